import numpy as np
import pytest

from mtf_lib.checkpoint.reading import candidates
from mtf_lib.compat.tensorflow import tf
from mtf_lib.config.configuration import Configuration
from mtf_lib.data.vocabulary.kinds import ByteVocabulary
from tests import formulas
from tests.commands import losses, metrics, mtf, train, train_arguments
from tests.images import LABELS, PICTURES, TILES, TINY_RESNET, resnet_formula, train_on_images

WEIGHT, TEMPERATURE = 0.25, 3
TAUGHT = [f"--gin_param=Distillation.label_weight={WEIGHT}"]
TAUGHT += [f"--gin_param=Distillation.temperature={TEMPERATURE}"]
# One step that subtracts the gradient.
PLAIN = ["Update.optimizer=@SGD()", "Schedule.factors='constant'", "learning_rate=1.0"]
PLAIN = ["--steps=1", *(f"--gin_param={x}" for x in PLAIN)]


def weights(run):
    checkpoint = candidates(str(run))[0]
    return {name: np.float64(checkpoint.read(name)) for name in checkpoint.shapes}


def soft_and_objective(logits, taught, labels):
    hard = -formulas.log_softmax(logits)[range(len(labels)), labels].mean()
    products = formulas.softmax(taught / TEMPERATURE) * formulas.log_softmax(logits / TEMPERATURE)
    soft = -products.sum(-1).mean() * TEMPERATURE**2
    return soft, WEIGHT * hard + (1 - WEIGHT) * soft


def test_by_token_the_step_follows_the_formulas_gradient(trained_run, tmp_path):
    (data := tmp_path / "a.tsv").write_text("2 and\t one\n")
    student = [*PLAIN, "--gin_param=d_model=8", "--gin_param=dropout_rate=0"]
    student += ["--gin_param=batch_size=1", "--mesh=model:2"]
    before = weights(train(tmp_path / "start", data, *student, "--steps=0"))
    run = train(tmp_path / "run", data, *student, *TAUGHT, f"--teacher={trained_run}")
    after, vocabulary = weights(run), ByteVocabulary()
    assert after.keys() == before.keys()

    inputs, targets = vocabulary.encode("2 and"), [*vocabulary.encode(" one"), 1]
    teacher, model = (Configuration(base=str(x)).model(vocabulary) for x in (trained_run, run))
    taught = formulas.target_logits(teacher, weights(trained_run), inputs, targets[:-1])

    def formula(values):
        logits = formulas.target_logits(model, values, inputs, targets[:-1])
        return soft_and_objective(logits, taught, targets)

    assert metrics(run)[0]["distillation_loss"] == pytest.approx(formula(before)[0], rel=1e-5)
    for name in "embedding", "decoder/block_0/feed_forward/input":
        gradient = before[name] - after[name]
        up, down = (formula(before | {name: before[name] + h * gradient})[1] for h in (1e-5, -1e-5))
        assert (up - down) / 2e-5 == pytest.approx(np.square(gradient).sum(), rel=1e-3)


@pytest.mark.slow
def test_by_class_the_step_follows_the_formulas_gradient(resnet_run, image_folders, tmp_path):
    student = [image_folders, *TINY_RESNET, *PLAIN, "--gin_param=batch_size=12", *TILES]
    start = train_on_images(tmp_path / "start", *student, "--steps=0")
    run = train_on_images(tmp_path / "run", *student, *TAUGHT, f"--teacher={resnet_run}")
    logits, taught = resnet_formula(start, PICTURES, True), resnet_formula(resnet_run, PICTURES)
    soft, _ = soft_and_objective(logits, taught, LABELS)
    assert metrics(run)[0]["distillation_loss"] == pytest.approx(soft, rel=1e-5)
    hard = formulas.softmax(logits) - tf.one_hot(LABELS, 3).numpy()
    cooled = formulas.softmax(logits / TEMPERATURE) - formulas.softmax(taught / TEMPERATURE)
    gradient = (WEIGHT * hard + (1 - WEIGHT) * TEMPERATURE * cooled).mean(0)
    np.testing.assert_allclose(weights(run)["labels_bias"], -gradient, atol=1e-5)


@pytest.mark.slow
def test_a_student_resumes_with_the_same_teacher_and_then_needs_none(text_file, tmp_path):
    teacher = train(tmp_path / "teacher", text_file, "--mesh=batch:1")
    whole = train(tmp_path / "whole", text_file, f"--teacher={teacher}", "--mesh=batch:1")
    part = train(
        tmp_path / "part", text_file, f"--teacher={teacher}", "--steps=5", "--mesh=model:2"
    )
    train(teacher, text_file, "--steps=20", "--mesh=batch:1")
    train(part, text_file, "--mesh=batch:2,model:2")
    assert losses(part) == pytest.approx(losses(whole), rel=1e-4)
    teacher.rename(tmp_path / "gone")
    assert mtf("sample", f"--model_dir={part}", "--max_new_tokens=2").status == 0


def test_a_teacher_of_another_kind_is_refused(resnet_run, text_file, tmp_path):
    result = mtf(*train_arguments(tmp_path, text_file, f"--teacher={resnet_run}"))
    assert result.status == 2 and "differ in their way to read an example" in result.err
