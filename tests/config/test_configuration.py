import sys

import pytest

from mtf_lib.config.configuration import Configuration
from mtf_lib.config.parsing import SHIPPED
from mtf_lib.core.layout import DEFAULT_LAYOUT, DeviceMesh, Layout, Placement
from mtf_lib.data.vocabulary.kinds import ByteVocabulary
from mtf_lib.jobs.steps import evaluation_step
from mtf_lib.system.errors import UserError
from mtf_lib.system.progress import log
from tests.commands import MACROS, losses, mtf, train
from tests.families.shipped import ALL_FAMILIES
from tests.media.tiny import TINY as MEDIA_FAMILIES


def shipped(folder):
    return sorted(f"{folder}/{path.name}" for path in (SHIPPED / folder).glob("*.gin"))


OTHERS = [f"models/{name}.gin" for name in (*ALL_FAMILIES, *MEDIA_FAMILIES)]
OTHERS += [x for x in shipped("models") if "image" in x or "resnet" in x]
TEXT_MODELS = [x for x in shipped("models") if x not in OTHERS]
OF_PAIRS = "models/encoder.gin", "models/evolved.gin", "models/universal.gin"
OF_PAIRS += ("models/translation_small.gin",)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_a_shipped_model_builds_with_the_layers_that_it_names(name):
    config = Configuration([name], [f"{k} = {x}" for k, x in (MACROS | {"num_layers": 2}).items()])
    step = evaluation_step(config.model(ByteVocabulary()), Placement(), 4, 16)
    stacks = {x.split("/")[0] for x in step.variables if x.endswith("/query")}
    sparse = {x.split("/")[0] for x in step.variables if "/experts/" in x}
    assert stacks
    assert sparse == (stacks if "MixtureOfExperts" in config.text() else set())


@pytest.mark.slow
@pytest.mark.parametrize("name", TEXT_MODELS)
def test_a_shipped_model_trains_in_bfloat16_with_dropout(name, tmp_path, text_file):
    (tmp_path / "labels.tsv").write_text("no\t0\nyes\t1\n" * 20)
    train(
        tmp_path,
        tmp_path / "labels.tsv" if name in OF_PAIRS else text_file,
        f"--gin_file={name}",
        "--gin_param=num_layers=2",
        "--gin_param=activation_dtype='bfloat16'",
        "--gin_param=warmup_steps=2",
        "--gin_param=learning_rate=0.03",
        "--mesh=batch:2,model:2",
    )
    assert losses(tmp_path)[-1] < losses(tmp_path)[0]


@pytest.mark.parametrize("name", shipped("layouts"))
def test_a_shipped_layout_fits_the_default_model(name):
    macros = MACROS | {"num_layers": 2}
    config = Configuration([name], [f"{key} = {value}" for key, value in macros.items()])
    mesh = DeviceMesh(tuple((axis, 2) for axis in Layout.parse(config.run.layout).axis_names))
    placement = config.placement(mesh)
    step = evaluation_step(config.model(ByteVocabulary()), placement, 8, 16)
    placement.check_names(step.graph.dimension_names)
    assert not placement.idle_axes


def test_the_character_model_is_within_its_budget():
    step = evaluation_step(Configuration().model(ByteVocabulary()), Placement(), 1, 1)
    assert sum(variable.shape.size for variable in step.variables.values()) <= 850_000


def test_files_as_people_save_them_and_their_includes(tmp_path):
    (tmp_path / "size.gin").write_bytes("\ufeff# é\r\nd_model = 24\r\n".encode())
    (tmp_path / "a.gin").write_text("include 'models/lm_base.gin'\n\ninclude \"size.gin\"  # x")
    assert Configuration([str(tmp_path / "a.gin")]).model(ByteVocabulary()).d_model == 24


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("include 'models/lm_base.gin'\n\nStack.layers = 2", "a.gin, line 3: .*'num_layers'"),
        ("\nd_model = = 2", "a.gin, line 2: gin cannot read"),
        ("d_model = [1,", "a.gin"),
        ("Blok.norm = @RMSNorm()", "line 1: .*Did you mean 'Block'"),
        ("Block.norm = @LayerNrom()", "line 1: .*Did you mean 'LayerNorm'"),
        ("d_modle = 2", "Did you mean 'd_model'"),
        ("Stack.num_layers = %depth", "'%depth' is used, but never set"),
        ("encoder/Stack.num_layers = 2", "no reference such as @encoder/"),
        ("Run.model = @a/LanguageModel\nStack.block = @b/Block()\na/b/Block.norm = 1", "@a/b/"),
        ("include 'a.gin'", "in a circle"),
        ("d_model = %d_model", "in a circle"),
        ("include 'models/lm_bas.gin'", "Did you mean 'models/lm_base.gin'"),
        ("num_heads = 2.5", "num_heads must be a whole number"),
        ("Block.norm = @RMSNorm", "Block.norm .*parentheses"),
        ("Update.optimizer = @AdamW", "Update.optimizer .*parentheses"),
        ("Update.optimizer = 'adamw'", "Update.optimizer"),
    ],
)
def test_a_mistake_is_named_in_one_line(tmp_path, text, message):
    (tmp_path / "a.gin").write_text(text)
    with pytest.raises(UserError, match=message) as caught:
        Configuration(["models/lm_base.gin", str(tmp_path / "a.gin")]).model(ByteVocabulary())
    assert "\n" not in str(caught.value)


def test_a_saved_layout_gives_way_on_a_mesh_without_its_axes(tmp_path):
    config = Configuration(flags={"Run.mesh": "x:2", "Run.layout": "heads:x", "Run.seed": 4})
    (tmp_path / "config.gin").write_text(config.text(config.placement(config.mesh)))
    saved = Configuration(base=str(tmp_path))
    assert (saved.mesh, saved.run.seed) == (None, 4)
    assert str(saved.placement(DeviceMesh.parse("x:4")).layout) == "heads:x"
    assert str(saved.placement(DeviceMesh.parse("batch:1")).layout) == DEFAULT_LAYOUT


def test_a_binding_with_no_scope_reaches_both_stacks_of_a_saved_run(tmp_path):
    config = Configuration(["models/t5.gin"], ["encoder/RMSNorm.epsilon = 0.5"])
    before = config.model(ByteVocabulary())
    (tmp_path / "config.gin").write_text(config.text())
    assert "\nSelfAttention.use_bias = False" in config.text()
    again = Configuration(base=str(tmp_path)).model(ByteVocabulary())
    assert repr(again) == repr(before)

    changes = ["SelfAttention.dropout_rate = 0.3", "RMSNorm.epsilon = 0.25"]
    model = Configuration(bindings=changes, base=str(tmp_path)).model(ByteVocabulary())
    blocks = model.encoder.layers[0], model.decoder.layers[0]
    assert [dict(x.sublayers)["attention"].dropout_rate for x in blocks] == [0.3, 0.3]
    assert [x.norm.epsilon for x in blocks] == [0.5, 0.25]


def test_a_binding_that_a_scoped_one_beats_is_reported(tmp_path, pairs_run):
    same = "Block.sublayers=[('attention', @SelfAttention()), ('feed_forward', @FeedForward())]"
    result = mtf("export", f"--model_dir={pairs_run}", f"--output={tmp_path}", "--gin_param", same)
    assert "'Block.sublayers' does not replace decoder/Block.sublayers." in result.err


def saved_run(folder, *arguments):
    config = Configuration(*arguments)
    config.model(ByteVocabulary())
    (folder / "config.gin").write_text(config.text())
    return str(folder)


def test_a_new_job_forgets_a_mixture(tmp_path):
    task = ["Data.tasks = [@a/Task()]", "a/Task.name = 'a'", "a/Task.train = %files"]
    base = saved_run(tmp_path, [], [*task, "files = 'a.txt'", "a/Task.holdout = 0.5"])
    assert not Configuration(base=base, new_job=True).data.tasks
    assert not Configuration(bindings=["Data.tasks = []"], base=base).data.tasks
    assert Configuration(bindings=task, base=base, new_job=True).data.tasks[0].holdout is None


def test_a_saved_import_is_found_in_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    (tmp_path / "config.gin").write_text("import beside_the_run\ninclude 'models/lm_char.gin'")
    (tmp_path / "beside_the_run.py").write_text("")
    with pytest.raises(UserError, match=r"'beside_the_run'.*PYTHONPATH"):
        Configuration(base=str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert "import beside_the_run" in Configuration(base=str(tmp_path)).text()


def test_what_gin_files_change_of_a_saved_run_is_reported(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(log, "warning", lambda text, *values: warnings.append(text % values))
    command = ["models/encoder.gin"], ["activation = 'gelu'"]
    base = saved_run(tmp_path, *command)
    Configuration(*command, base=base)
    assert not warnings
    Configuration(["models/encoder.gin"], ["Encoder.classes = ['1', '0']"], base=base, new_job=True)
    assert warnings[0].startswith("Encoder.classes was ['0', '1']")
    assert warnings[1].endswith(": activation ('gelu' to 'relu').")


def test_a_language_model_from_a_t5_is_not_trained_by_span_corruption(tmp_path):
    base = saved_run(tmp_path, ["models/t5.gin"])
    assert Configuration(base=base, new_job=True).data.corruption
    assert not Configuration(["models/lm_base.gin"], base=base, new_job=True).data.corruption
