from megarl.config import load_config
from megarl.config.load import dump_config


def test_a_stored_config_has_no_secret_and_keeps_the_rest():
    settings = [
        "cluster.env={HF_TOKEN: hunter2, WANDB_API_KEY: hunter2, NCCL_DEBUG: INFO}",
        "cluster.env.https_proxy=http://me:hunter2@proxy:3128",
        "rollout.sglang={max_total_tokens: 4096, ssl_keyfile_password: hunter2}",
        "rollout.environment_args={judge: {api-key: hunter2, answer_key: gold}}",
    ]
    config = load_config(None, settings)
    stored = dump_config(config)
    assert "hunter2" not in stored and config.cluster.env["HF_TOKEN"] == "hunter2"
    assert all(kept in stored for kept in ("NCCL_DEBUG: INFO", "max_total_tokens: 4096", "answer_key: gold"))


def test_every_mapping_of_variables_or_arguments_is_covered():
    mappings = ("rollout.env", "actor.env", "critic.env", "reward.kwargs")
    settings = [f"{key}={{WANDB_KEY: hunter2, url: 'https://h/v1?key=hunter2'}}" for key in mappings]
    settings.append("reward.kwargs.judges=[{headers: {Authorization: hunter2}, api_key_env: MY_KEY}]")
    stored = dump_config(load_config(None, settings))
    assert "hunter2" not in stored and "api_key_env: MY_KEY" in stored
