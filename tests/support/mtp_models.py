"""Tiny models with a multi-token prediction (MTP) layer, and what transformers' `MtpLayer` computes."""

import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny_models

KINDS = ["deepseek_v3", "glm4_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next"]
KINDS_WITHOUT_DRAFTS = ["deepseek_v32", "glm4_moe_lite", "glm_moe_dsa"]  # their layer only trains
# From transformers' modules to the names in published files.
_DEEPSEEK_NAMES = {"mtp_block.": "", "post_norm.": "shared_head.norm."}
_QWEN_NAMES = {
    "mtp_block.": "layers.0.",
    "post_norm.": "norm.",
    "enorm.": "pre_fc_norm_embedding.",
    "hnorm.": "pre_fc_norm_hidden.",
    "eh_proj.": "fc.",
}


class Reference:
    """The model of `save_model`, with its MTP layer, which follows from the seed."""

    def __init__(self, folder, counting=False):
        from transformers.modeling_layers import MtpLayer

        self.model = tiny_models.load_model(folder)
        self._decoder = self.model.get_decoder()
        config = self._decoder.config
        self._is_qwen = config.model_type.startswith("qwen")
        self._prefix = f"model.layers.{config.num_hidden_layers}."
        last = config.num_hidden_layers - 1
        torch.manual_seed(1)
        self.layer = MtpLayer(config, type(self._decoder.layers[last]), type(self._decoder.norm), last)
        if config.model_type == "glm_moe_dsa":  # its layer also returns the keys that it selected
            self.layer.mtp_block.register_forward_hook(lambda _module, _inputs, outputs: outputs[0])
        tiny_models.randomise(self.layer)
        if counting:  # it then mostly passes the embedding on, as the model's own layers do
            _weaken_layers(dict(self.layer.named_parameters()))
            projection = self.layer.eh_proj.weight
            projection.data = 0.15 * (projection.data + torch.eye(*projection.shape))

    def stored_tensors(self):
        prefix, names = ("mtp.", _QWEN_NAMES) if self._is_qwen else (self._prefix, _DEEPSEEK_NAMES)
        tensors = {}
        for name, tensor in tiny_models.stored_tensors(self.layer).items():
            module = name.partition(".")[0] + "."
            tensors[prefix + names.get(module, module) + name.removeprefix(module)] = tensor
        return tensors

    def copies(self):
        """DeepSeek's format repeats the embedding and the head."""
        if self._is_qwen:
            return {}
        copies = {"embed_tokens": self._decoder.embed_tokens, "shared_head.head": self.model.lm_head}
        return {f"{self._prefix}{name}.weight": m.weight.detach().clone() for name, m in copies.items()}

    @torch.no_grad()
    def hidden(self, tokens):
        return self._decoder(torch.tensor([tokens])).last_hidden_state[0]

    def predict(self, hidden, next_tokens):
        """The layer's output and logits, from hidden states and the token after each."""
        embeddings = self._decoder.embed_tokens(torch.tensor([next_tokens])).detach()
        positions = torch.arange(1, len(next_tokens) + 1)[None]
        causal = torch.full((1, 1, len(next_tokens), len(next_tokens)), -torch.inf).triu(1)
        rotations = self._decoder.rotary_emb(embeddings, positions)
        output = self.layer(embeddings, hidden[None], rotations, causal, positions, None)[0]
        return output, output @ self.model.lm_head.weight.detach().T

    def token_losses(self, prompt, response, temperature):
        """One for each token of the response; 0 for a row's second token, which the layer cannot predict."""
        tokens = prompt + response
        _, logits = self.predict(self.hidden(tokens)[:-1], tokens[1:])
        losses = -(logits[:-1] / temperature).log_softmax(-1)[range(len(tokens) - 2), tokens[2:]]
        return torch.cat([torch.zeros(2), losses])[len(prompt) :]

    @torch.no_grad()
    def verifications(self, prompt, response, steps):
        """How many it takes to yield the response, if each accepts the drafts that equal its tokens."""
        tokens = prompt + response
        hidden, known, count = self.hidden(tokens), len(prompt) + 1, 0
        while known < len(tokens):
            states = hidden[: known - 1]
            for _ in range(steps):
                output, logits = self.predict(states, tokens[1:known])
                if known == len(tokens) or logits[-1].argmax() != tokens[known]:
                    break
                states, known = torch.cat([states, output[-1:]]), known + 1
            known, count = known + 1, count + 1
        return count


def save_model(folder, kind, counting=False, **changes):
    """A `counting` model most often follows each token with the next id, and its MTP layer often knows."""
    if counting:
        changes["tie_word_embeddings"] = False
    if not kind.startswith("qwen"):
        changes["num_nextn_predict_layers"] = 1
    file = tiny_models.save_model(folder, kind, **changes) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    if counting:
        _weaken_layers(tensors)
        embedding = next(tensor for name, tensor in tensors.items() if name.endswith("embed_tokens.weight"))
        tensors["lm_head.weight"] = embedding.roll(1, dims=0)
        save_file(tensors, file, {"format": "pt"})
    return add_layer(folder, counting)


def add_layer(folder, counting=False):
    file, reference = folder / "model.safetensors", Reference(folder, counting)
    tensors = load_file(file) | reference.stored_tensors() | reference.copies()
    file.unlink()  # the reference may have it mapped
    save_file(tensors, file, {"format": "pt"})
    return reference


def _weaken_layers(tensors):
    for name, tensor in tensors.items():
        if any(output in name for output in ("o_proj", "out_proj", "down_proj")):
            tensor.data *= 1.6 / tensor.shape[-2]  # which is the hidden size
