"""`rollout.sglang` against SGLang's real parser."""

import argparse

import pytest

from megarl.config import load_config
from megarl.engines import options
from megarl.errors import InputError

pytestmark = pytest.mark.workers

RESERVED = {"model_path", "dtype", "tp_size", "dp_size", "pp_size", "api_key", "admin_api_key", "config"}
RESERVED |= {"host", "port", "nnodes", "node_rank", "dist_init_addr", "base_gpu_id", "gpu_id_step", "use_ray"}
RESERVED |= {"json_model_override_args", "mm_process_config"}


@pytest.fixture(scope="module")
def parser(ray):  # Ray is confined before SGLang may import it
    return options.sglang_parser()


def with_options(mapping):
    return load_config(None, [f"rollout.sglang={mapping}"])


def is_refused(mapping):
    try:
        options.user_options(with_options(mapping))
    except InputError:
        return True
    return False


def test_exactly_the_options_that_megarl_sets_are_refused_under_all_their_names(parser):
    for flag, action in parser._option_string_actions.items():
        assert is_refused(f"{{{flag.lstrip('-')}: 2}}") == (action.dest in RESERVED), flag
    assert all(is_refused(mapping) for mapping in ("{dp: 2}", "{pp: 2}", "{tp: 2}", "{tp_size: null}"))
    assert not is_refused("{pp_size: 1, gpu_id_step: 1}")


def test_false_turns_every_switch_off(parser):
    switches = [action for action in parser._actions if action.nargs == 0]
    negatable = {action.dest for action in switches if isinstance(action, argparse.BooleanOptionalAction)}
    assert negatable == options.NEGATABLE
    args = options.as_arguments({action.dest: False for action in switches})
    parsed = vars(parser.parse_args(["--model-path=model", *args]))
    assert not any(parsed[action.dest] for action in switches)
    assert {parsed[name] for name in negatable} == {False}


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"mem_fraction_statc": 0.7}, "no such option; did you mean mem_fraction_static?"),
        ({"mem_fraction_static": "most"}, "invalid float value: 'most'"),
        ({"attention_backend": "flash"}, "invalid choice: 'flash' (choose from"),
        ({"disable_radix_cache": "yes"}, 'takes true or false, not "yes"'),
        ({"chunked_prefill_size": False}, "takes a value, not false"),
        ({"dllm_fdf": False}, "write out dllm_fdfo"),
    ],
)
def test_a_bad_option_is_named(parser, given, problem):
    found = options.find_problem(given, parser)
    assert found.startswith(f"rollout.sglang.{next(iter(given))}: ") and problem in found


def test_good_options_pass(parser):
    given = {"mem_fraction": 0.7, "ep": 2, "cuda_graph_bs_decode": [1, 2], "page_size": None}
    given |= {"dllm_fdfo": False, "max_total_tokens": "32k", "cuda_graph_config": {"decode": {"max_bs": 8}}}
    assert options.find_problem(given, parser) == ""


def test_the_check_asks_sglang_only_if_there_are_options():
    with pytest.raises(InputError, match="did you mean page_size"):
        options.check_options(with_options("{page-sise: 1}"))
    asked = options._ask_sglang.cache_info()
    options.check_options(load_config(None, []))
    assert options._ask_sglang.cache_info() == asked
