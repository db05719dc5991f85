"""The engines, which are stock SGLang servers that generate the rollouts.

The controller launches and supervises them through `engine_group.py`, and rollout workers sample from them
through `generation_client.py`. `server_args.py` turns a config into a server's command line, and
`engine_checks.py` refuses a config whose engines could not work. `cpu/` lets SGLang serve without a GPU.
`sglang_models/` and `sglang_processors/` are plug-ins through which it takes images.
"""
