"""Where the expected logprobs of a case come from: a recording, transformers, or another case."""
