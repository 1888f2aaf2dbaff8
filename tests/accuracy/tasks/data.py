import datasets


def numbers(**_metadata):
    def rows(values):
        return datasets.Dataset.from_list(
            [{"text": f"say {n}", "word": str(n), "odd": n % 2} for n in values]
        )

    return datasets.DatasetDict(test=rows(range(300)), train=rows(range(900, 910)), few=rows(range(500, 520)))
