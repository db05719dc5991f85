"""The weight sync, which gives the engines the actor's new weights after each update.

The actor's weights are sharded over Megatron's ranks, and SGLang loads whole Hugging Face tensors. So the
ranks of each pipeline stage gather their shards into such tensors and pack them into *buckets* of about
`rollout.sync_bucket_mb`. One bucket is sent while the next is gathered, so no process holds the whole model.
The controller only tells ranks and engines when to send and receive. There are three modes, each a subclass
of `WeightSync`:

- `BroadcastSync`, for engines on GPUs of their own. The first rank of each stage broadcasts its buckets over
  a process group that it shares with all engines. A *full* sync sends every weight. A *delta* sync sends only
  the elements that have changed, and verifies the result with checksums (`deltas.py`, `loader.py`).
- `ColocatedSync`, for engines on the actor's GPUs. The engines release their memory while the actor trains.
  Afterwards every bucket is copied to each GPU, where the engine's rank reads it through a CUDA IPC handle.
- `AdapterSync`, for LoRA. The engines read the frozen model from its files, and get only the adapters. These
  go through Ray's object store into files on the engines' nodes.

`sending_rank.py` and `senders.py` hold the code that runs on the actor's ranks.
"""
