"""The classes that a new run of a model of images takes from its data."""

from mtf_lib.data.images.sources import class_names, open_images
from mtf_lib.data.settings import Data
from mtf_lib.models.image_model import ImageModel
from mtf_lib.system.errors import UserError


def classes_for(model: ImageModel, data: Data, inherited: bool) -> int | list[str] | None:
    """None if the model's own stay. Those that are `inherited` give way to data that differs."""
    sets = open_images(data.listed("train"), "train", report=False)
    names, own = class_names(sets), model.class_names
    count = max((number + 1 for x in sets for number in x.numbers), default=0)
    if names and count:
        raise UserError("Some of the data names its classes, and some numbers them.")
    if model.classes is not None:
        covers = set(names) <= set(own) if names else count == len(own)
        names_a_count = isinstance(model.classes, int) and len(names) == len(own)
        if covers or not (inherited or names_a_count):
            return None
    if (len(names) or count) < 2:
        found = f"only the class '{names[0] if names else 0}'" if names or count else "no labels"
        raise UserError(
            f"{', '.join(data.listed('train'))} has {found}. Put each class's images in a folder "
            "of its own, or give an .npz an array 'label'."
        )
    return names or count
