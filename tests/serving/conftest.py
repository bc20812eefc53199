import pytest

from tests.post_training.templates import QWEN


@pytest.fixture(scope="session")
def tool_template(tmp_path_factory):
    """The flag for a chat template that has tools."""
    path = tmp_path_factory.mktemp("template") / "tools.jinja"
    path.write_text(QWEN)
    return f"--chat_template={path}"


@pytest.fixture(scope="package")
def server(chat_run, tool_template):
    """Serves `chat_run`, with 4 slots, a queue of 8 and 512 tokens of context."""
    from tests.serving.servers import in_a_thread

    with in_a_thread(chat_run, tool_template, length=512) as started:
        yield started
