import re

import numpy as np
import pytest

from mtf_lib.serving.guards import Guards
from tests.commands import mtf, train, wait_for
from tests.exchange.runs import run_logits
from tests.formulas import softmax
from tests.serving.browser import opened
from tests.serving.servers import in_a_thread

MARKUP = '<img src=x onerror="document.title=1"></span><script>document.title=1</script>&amp;'


def test_the_tree_holds_each_text_with_its_own_log_probability(server, chat_run, monkeypatch):
    from mtf_lib.serving import inside

    trees = []
    monkeypatch.setattr(inside, "token_label", lambda _, token: token)
    monkeypatch.setattr(inside.inside_page, "beam_section", lambda tree: str(trees.append(tree)))
    prompt = [40, 41, 42]
    assert server.ask("/inside", {"view": "beam", "prompt_token_ids": prompt}).status == 200

    def texts(branches, before):
        for branch in branches:
            yield before + branch.tokens, branch
            yield from texts(branch.forks, before + branch.tokens)

    found = list(texts(trees[0], prompt))
    for (ids, branch), logits in zip(
        found, run_logits(chat_run, [x for x, _ in found]), strict=True
    ):
        own = np.log(softmax(logits))[range(len(ids) - 1), ids[1:]]
        assert branch.log_prob == pytest.approx(own[len(prompt) - 1 :].sum(), abs=1e-3)
    ends = [branch for _, branch in found if not branch.forks]
    assert [sum(x.is_best for x in ends), sum(x.is_kept for x in ends)] == [1, 4] and len(ends) > 4


@pytest.fixture(scope="module")
def experts_run(tmp_path_factory, text_file):
    settings = "--gin_file=experts/top2.gin", "--gin_param=num_experts=4", "--mesh=batch:1"
    sizes = "--gin_param=sequence_length=160", "--gin_param=num_layers=2"
    sizes += "--gin_param=expert_hidden_size=8", "--chat_template=plain"
    return train(tmp_path_factory.mktemp("run") / "experts", text_file, *settings, *sizes)


@pytest.mark.slow
def test_its_maps_are_those_of_mtf_inspect(experts_run, tmp_path):
    page = tmp_path / "page.html"
    assert (
        mtf(
            "inspect",
            f"--model_dir={experts_run}",
            "--prompt=<b>a",
            "--mesh=batch:1",
            f"--html={page}",
        ).status
        == 0
    )
    body = {"prompt_token_ids": [0, 62, 100], "token_ids": [64, 99]}
    with in_a_thread(experts_run, "--mesh=batch:2,model:2") as server:
        attention, experts = (
            server.ask("/inside", body | {"view": x}).out for x in ("attention", "experts")
        )
    for view, pattern, count in (attention, "base64,.*?>", 8), (experts, "<small>.*?<", 5):
        assert re.findall(pattern, view) == re.findall(pattern, page.read_text())
        assert len(re.findall(pattern, view)) % count == 0
    assert re.search(r"&lt;<small>\d \d<", experts)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1100, 360])
def test_in_a_browser_markup_stays_text_and_nothing_overflows(experts_run, width):
    with (
        in_a_thread(experts_run, guards=Guards("secret"), length=160) as server,
        opened(server.url, width) as page,
    ):
        wait_for(page.find("#key").is_displayed)
        page.fill(key="secret\t")
        wait_for(lambda: page.find("#name").text == "tiny")
        page.send(MARKUP, mode="Complete", max_tokens=12, temperature=1, seed=1)
        settings = {"model": "", "max_tokens": 12, "seed": 1, "logprobs": 5}
        (expected,) = server.client.completions.create(prompt=MARKUP, **settings).choices
        assert page.texts("#text") == [MARKUP + expected.text]
        assert len(page.texts("#tokens button")) == len(expected.logprobs.tokens)
        page.find("#tokens button:nth-child(2)").click()
        shares = [float(x.rstrip("%")) / 100 for x in page.texts("#rivals td:nth-child(2)")]
        rivals = sorted(expected.logprobs.top_logprobs[1].values(), reverse=True)
        np.testing.assert_allclose(shares, np.exp(rivals), rtol=0.01)
        for view, selector in ("beam", ".tree li"), ("attention", "figure"), ("experts", "small"):
            page.view(view)
            assert page.texts(f"#view {selector}") and not page.overflows
        assert "".join(x[0] for x in page.texts("#view .piece")[1:5]) == "<img"

        page.send(MARKUP, mode="Chat")
        page.send("more", max_tokens=3)
        assert page.texts("#history .user") == [MARKUP] and not page.overflows
        page.send("x" * 200)
        assert "context has room for 160" in page.find("#error").text

        assert page.driver.title == "tiny" and not page.texts("img[src=x], main script")
        loaded = page.driver.execute_script("return performance.getEntries().map(x => x.name)")
        assert all(x.startswith(server.url) for x in loaded if x.startswith("http"))
        logs = [
            x
            for x in page.driver.get_log("browser")
            if x["source"] != "network" and x["level"] != "DEBUG"
        ]
        assert not logs
