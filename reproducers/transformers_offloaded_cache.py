"""Transformers' offloaded cache prefetches keys and values on a stream that does not wait for the model's stream.

    python transformers_offloaded_cache.py [synchronized]

It needs one GPU, and exits 1 if the fault shows. The model is tiny, so a spinning kernel in its first layer stands for
the work of a large model, which keeps the GPU behind the host. With `synchronized`, the cache's prefetch stream waits
for the current stream, and the results are right.
"""

import sys

import torch
import transformers


def logits(model, cache):
    prompt = torch.randint(64, (1, 16), generator=torch.Generator().manual_seed(1)).cuda()
    options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0, "eos_token_id": None}
    return torch.stack(
        model.generate(prompt, max_new_tokens=3, do_sample=False, past_key_values=cache, **options).logits
    )


class WaitingCache(transformers.DynamicCache):
    def prefetch(self, *arguments):
        self.prefetch_stream.wait_stream(torch.accelerator.current_stream())
        super().prefetch(*arguments)


torch.manual_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, initializer_range=0.2)).cuda().eval()
model.model.layers[0].self_attn.q_proj.register_forward_pre_hook(lambda *_: torch.cuda._sleep(100_000_000))
offloaded = WaitingCache if "synchronized" in sys.argv else transformers.DynamicCache
wrong = 0
for _ in range(10):
    torch.nn.init.normal_(model.model.embed_tokens.weight)  # New data, so that stale data is wrong.
    expected = logits(model, transformers.DynamicCache(config=model.config))
    wrong += not torch.allclose(logits(model, offloaded(config=model.config, offloading=True)), expected, atol=1e-3)
print(f"Transformers {transformers.__version__}: the logits were wrong in {wrong} of 10 runs")
sys.exit(bool(wrong))
