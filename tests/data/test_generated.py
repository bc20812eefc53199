import pytest

from mtf_lib.data.readers import generated
from mtf_lib.data.readers.sources import open_source
from mtf_lib.system.errors import UserError

ANSWERS = {
    "copy": str,
    "reverse": lambda text: text[::-1],
    "addition": lambda text: str(sum(map(int, text.split("+")))),
}


@pytest.mark.parametrize("task", ANSWERS)
def test_the_pairs_are_right_and_the_splits_are_apart(task, monkeypatch):
    monkeypatch.setitem(generated.SIZES, "train", 5000)
    train, held = (
        {x.inputs: x.targets for x in open_source([f"generated:{task}"], split).examples()}
        for split in ("train", "validation")
    )
    assert len(held) > 500 and not train.keys() & held.keys()
    assert all(ANSWERS[task](given) == wanted for given, wanted in (train | held).items())


def test_a_wrong_name_is_explained():
    with pytest.raises(UserError, match="Did you mean 'reverse'"):
        open_source(["generated:revers"])
