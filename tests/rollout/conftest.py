import asyncio

import pytest


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    from tests.support.agent_endpoint import Server
    from tests.support.scripted_model import WITH_TOOLS, save_tokenizer

    with asyncio.Runner() as runner:
        server = Server(save_tokenizer(tmp_path_factory.mktemp("model"), WITH_TOOLS), runner)
        yield server
        runner.run(server.close())
