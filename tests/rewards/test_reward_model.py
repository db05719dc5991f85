"""The `reward_model` reward against transformers: on real SGLang, and on a scripted server for its faults."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests
import torch
from tokenizers import Tokenizer

from megarl.config import Config
from megarl.engines.server_args import server_args, server_env, server_options
from megarl.errors import InputError
from megarl.rewards import RewardRequest
from megarl.rewards.functions import load_reward
from megarl.rewards.score import GradingError
from megarl.rewards.settings import check_node
from megarl.rollout.plugin_checks import check_plugins, needs_answer
from tests.rewards.test_verl_and_slime_forms import QUESTION, Run
from tests.rollout.test_groups import VOCAB, numbers, save_tokenizer
from tests.support import tiny_models

KEY = "rm-test-0123456789"
LABELS = ["bad", "good", "dull"]
# Unlike the policy's, and it writes the BOS that the tokenizer would also add.
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.reasoning_content }}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
CONTEXT = 128


def save_classifier(folder, kind="llama", labels=LABELS):
    import transformers

    folder.mkdir(exist_ok=True)
    save_tokenizer(folder, TEMPLATE)
    shape = tiny_models.stated_config(
        kind, vocab_size=len(transformers.AutoTokenizer.from_pretrained(folder))
    )
    config = transformers.AutoConfig.for_model(**shape, id2label=dict(enumerate(labels)))
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.15)
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def transformers_logits(folder, messages, response):
    import transformers

    conversation = [*messages, {"role": "assistant", "content": response}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(conversation, return_tensors="pt", return_dict=True)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return model(inputs["input_ids"]).logits[0]


def changed_copy(folder, to, **changes):
    shutil.copytree(folder, to)
    (to / "config.json").write_text(json.dumps(json.loads((to / "config.json").read_text()) | changes))
    return to


def configure(settings, **sections):
    return Config(reward={"function": "reward_model", "kwargs": settings}, **sections)


def score(settings, response="r", messages=QUESTION):
    request = RewardRequest("", response, None, {}, messages)
    return asyncio.run(load_reward("reward_model", settings).call(request))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("classifier"))


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("RM_API_KEY", KEY)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def launch_sglang(folder, scratch):
    """Yields the address of a real server, which listens on loopback alone."""
    config, port = Config(model={"dtype": "float32"}), free_port()
    options = server_options(config, on_gpu=False) | {"host": "127.0.0.1", "port": port}
    options |= {"is_embedding": True, "context_length": CONTEXT, "allow_auto_truncate": True}
    env = os.environ | server_env(config, "127.0.0.1", KEY, on_gpu=False)
    env |= {"GLOO_SOCKET_IFNAME": "lo", "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/ranks"}
    command = [sys.executable, "-m", "megarl.cluster.die_with_parent", str(os.getpid())]
    command += ["megarl.engines.launcher", *server_args(folder, options)]
    url, log = f"http://127.0.0.1:{port}", scratch / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + 400
        while not is_healthy(url):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def is_healthy(url):
    try:
        return requests.get(f"{url}/health", timeout=5).ok
    except requests.RequestException:
        return False


@pytest.fixture
def real(classifier, tmp_path_factory):
    with launch_sglang(classifier, tmp_path_factory.mktemp("server")) as url:
        yield {"base_url": url, "model": str(classifier), "api_key_env": "RM_API_KEY", "label": "good"}


@pytest.mark.workers
@pytest.mark.long
def test_sglang_gives_transformers_score(real, classifier, tmp_path):
    check_node(configure(real))
    turns = ["ab</s>", "<think>hm</think>\n\nb a 漢</s>", "<think>never ends", "x" * CONTEXT]
    batch = Run(tmp_path)("reward_model", *turns, kwargs=real, timeout=120)
    expected = [transformers_logits(classifier, QUESTION, text)[1].item() for text in ("ab", "b a 漢", "")]
    assert batch.reward[:3].tolist() == pytest.approx(expected, abs=1e-5)
    assert batch.reward[:3].diff().abs().min() > 1e-3
    assert numbers(batch.reward)[3] is None and "read only" in batch.error[3]

    earlier = [*QUESTION, {"role": "assistant", "content": "a"}, {"role": "tool", "content": "7"}]
    logits = transformers_logits(classifier, earlier, "r")
    for activation, values in (
        ("identity", logits),
        ("sigmoid", logits.sigmoid()),
        ("softmax", logits.softmax(0)),
    ):
        settings = real | {"label": 2, "activation": activation}
        assert score(settings, messages=earlier) == pytest.approx(values[2].item(), abs=1e-5)

    padded = changed_copy(classifier, tmp_path / "padded", pad_token_id=VOCAB.index("</s>"))
    expected = transformers_logits(padded, QUESTION, "r")[1].item()
    assert abs(expected - transformers_logits(classifier, QUESTION, "r")[1].item()) > 1e-3
    assert score(real | {"model": str(padded)}) == pytest.approx(expected, abs=1e-5)

    scored = 0
    for length in range(CONTEXT - 20, CONTEXT - 4):  # around the limit, each is scored whole or not at all
        try:
            result = score(real, "x" * length)
        except GradingError as error:
            assert "read only" in str(error)
            continue
        assert result == pytest.approx(
            transformers_logits(classifier, QUESTION, "x" * length)[1].item(), abs=1e-5
        )
        scored += 1
    assert 0 < scored < 16

    tiny_models.save_tokenizer(padded)
    with pytest.raises(InputError, match="has another tokenizer"):
        check_node(configure(real | {"model": str(padded)}))
    with pytest.raises(InputError, match="wants a key"):
        check_node(configure(real | {"api_key_env": None}))


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            status, reply = (
                200,
                {"tokens": server.tokenizer.encode(body["prompt"], add_special_tokens=False).ids},
            )
        else:
            server.texts.append(server.tokenizer.decode(body["input_ids"], skip_special_tokens=False))
            scores = {"embedding": [1, 2, 3], "meta_info": {"prompt_tokens": len(body["input_ids"])}}
            status, reply = server.script.pop(0) if server.script else (200, {})
            reply = scores | reply
        self.send_response(status if self.path in ("/tokenize", "/classify") else 404)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(classifier):
    """A scripted server. Each entry of its `script` is a status, and what to change in the reply."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.texts, server.script = [], []
        server.tokenizer = Tokenizer.from_file(str(classifier / "tokenizer.json"))
        url = f"http://127.0.0.1:{server.server_port}/v1"
        server.settings = {"base_url": url, "model": str(classifier), "label": "dull"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_model_reads_its_own_template_with_one_bos_and_no_thinking(server):
    messages = [
        {"role": "user", "content": "<think>q"},
        {"role": "assistant", "content": "a", "reasoning_content": "hm"},
        {"role": "assistant", "content": "<think>hm</think> b"},
    ]
    assert score(server.settings, "hm</think>\nr", messages) == 3
    score(server.settings | {"show_thinking": True}, "hm</think>\nr", messages)
    assert server.texts == [
        "<s>u:<think>q</s>a:a</s>a:b</s>a:r</s>",
        "<s>u:<think>q</s>a:hma</s>a:<think>hm</think> b</s>a:hm</think>\nr</s>",
    ]


def test_a_busy_server_is_tried_again_but_not_one_that_refuses(server):
    server.script += [
        (503, {}),
        (429, {}),
        (200, {}),
        (400, {"error": "The input is longer than the context"}),
    ]
    assert score(server.settings) == 3
    with pytest.raises(GradingError, match="longer than the context"):
        score(server.settings)
    assert len(server.texts) == 4


def test_a_model_with_one_label_needs_no_setting(server, classifier, tmp_path):
    model = changed_copy(classifier, tmp_path / "one", id2label={"0": "LABEL_0"})
    settings = server.settings | {"model": str(model), "label": None}
    server.script += [(200, {"embedding": [-900]})] * 3
    assert (score(settings), score(settings | {"activation": "sigmoid"})) == (-900, 0)
    with pytest.raises(InputError, match="softmax of one label"):
        check_node(configure(settings | {"activation": "softmax"}))


@pytest.mark.parametrize(
    ("settings", "reply", "message"),
    [
        ({"label": None}, (200, {}), "label: must be .*: bad, good, dull"),
        ({"label": 3}, (200, {}), "label: must be"),
        ({"model": "/no/such/folder"}, (200, {}), "reward.kwargs.model: cannot load"),
        ({}, (200, {"embedding": [0.1] * 32}), "is not the sequence classifier .* 32 numbers"),
        ({}, (200, {"embedding": None}), "sent no scores"),
        ({"retries": 0}, (500, {}), "reward model at http://127.0.0.1.* failed"),
    ],
)
def test_a_wrong_server_or_model_is_found_at_the_start(server, settings, reply, message):
    config = configure(server.settings)
    check_plugins(config)
    assert not needs_answer(config) and not server.texts  # `megarl plan` needs no server
    check_node(config)
    server.script.append(reply)
    with pytest.raises(InputError, match=message):
        check_node(configure(server.settings | settings))


def test_a_server_that_is_down_is_found_at_the_start(classifier):
    with socket.socket() as unused:  # holds a port, and refuses connections to it
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        settings = {"base_url": "${oc.env:RM_URL}", "model": str(classifier), "retries": 0}
        with pytest.raises(InputError, match=f"reward model at {url} failed: APIConnectionError"):
            check_node(configure(settings, cluster={"env": {"RM_URL": url}}))
