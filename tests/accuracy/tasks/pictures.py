import datasets
from PIL import Image


def colours(**_metadata):
    names = ["red", "blue"] * 10
    pictures = [Image.new("RGB", (32, 32), name) for name in names]
    return datasets.DatasetDict(test=datasets.Dataset.from_dict({"colour": names, "picture": pictures}))
