"""The hardware that a run uses: its cards, its chip, and what `doctor` says of them."""
