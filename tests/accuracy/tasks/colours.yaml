task: colours
custom_dataset: !function pictures.colours
test_split: test
output_type: generate_until
doc_to_image: [picture]
doc_to_text: What colour is it?
doc_to_target: colour
generation_kwargs: {until: ["\n"], max_gen_toks: 4}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
