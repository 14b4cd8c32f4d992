"""A small random DiffusionGemma, as transformers saves it, and that library's sampler on it."""

import json
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.diffusion_gemma import generation_diffusion_gemma as generation

from tests.support import ROOT
from vllm_dllm.kernels.noise import Purpose, draw, noise_key, random_token

PUBLISHED = json.loads((ROOT / "tests/published/other_formats/diffusiongemma.json").read_bytes())
SPECIAL = """<eos> <turn|> <|tool_response> <bos> <|turn> <|tool_call> <tool_call|> <|"|> <|channel>
<channel|> <|tool> <tool|> <tool_response|> <|think|> <pad> <mask>""".split()
EOS, VOCAB, CANVAS, WINDOW = 256, 272, 8, 6
_TEMPLATE = """{% if tools %}{{ tools | tojson }}{% endif %}\
{% for m in messages %}<|turn>{{ m.content }}<turn|>{% endfor %}<|turn>"""


def write_small_gemma(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", chat_template=_TEMPLATE
    ).save_pretrained(folder)

    text = PUBLISHED["text_config"] | {
        **{"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "num_global_key_value_heads": 1},
        **{"head_dim": 16, "global_head_dim": 32, "num_experts": 8, "top_k_experts": 3},
        **{"num_hidden_layers": 3, "layer_types": PUBLISHED["text_config"]["layer_types"][3:6]},
        **{"vocab_size": VOCAB, "sliding_window": WINDOW, "max_position_embeddings": 512},
        **{"eos_token_id": EOS, "dtype": "float32"},
    }
    vision = PUBLISHED["vision_config"] | {"num_hidden_layers": 1, "intermediate_size": 16}
    vision |= {"hidden_size": 72, "num_attention_heads": 1, "num_key_value_heads": 1}
    vision |= {"position_embedding_size": 4}
    own = {"text_config": text, "vision_config": vision, "canvas_length": CANVAS}
    config = transformers.DiffusionGemmaConfig.from_dict(
        PUBLISHED | own | {"eos_token_id": EOS, "dtype": "float32"}
    )
    torch.manual_seed(0)
    model = transformers.DiffusionGemmaForBlockDiffusion(config).requires_grad_(False)
    for name, weight in model.model.decoder.named_parameters():
        if weight.ndim == 1:  # attention has a scale of 1, so its norms are small
            weight.normal_(0.6 if "q_norm" in name or "k_norm" in name else 1, 0.2)
        else:
            weight.normal_(0, 0.45 if "embed_tokens" in name else weight.size(-1) ** -0.5)
    # A stronger feedback would triple any rounding error in each step.
    model.model.decoder.self_conditioning.down_proj.weight.mul_(0.2)
    causal_layers = model.model.encoder.language_model.layers
    for n, layers in enumerate(zip(model.model.decoder.layers, causal_layers, strict=True)):
        for layer in layers:
            layer.layer_scalar.fill_(0.4 + 0.3 * n)
    model.save_pretrained(folder)
    return folder


def authors_steps(folder, prompt, new_tokens, seed, entropy_bound=0.1, **options):
    """transformers' own `generate`, with the engine's random numbers in place of torch's. Returns
    the answer, and each step's canvas and logits."""
    model = transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(folder)
    steps, at = [], SimpleNamespace(start=len(prompt) - CANVAS)
    prepare, forward = model._prepare_denoiser_inputs, model.forward

    def key(step, purpose):
        positions = torch.arange(at.start, at.start + CANVAS)
        return noise_key(torch.tensor(seed), torch.tensor(step), positions, purpose)

    def begin_block(**kwargs):
        at.start += CANVAS
        return prepare(**kwargs)

    def recorded(**kwargs):
        output = forward(**kwargs)
        canvas = kwargs["decoder_input_ids"][0].tolist()
        steps.append(SimpleNamespace(canvas=canvas, logits=output.logits[0].clone()))
        return output

    def noise(*_, **__):
        return random_token(key(len(steps), Purpose.CANVAS), VOCAB)[None]

    def multinomial(probabilities, num_samples):
        return draw(probabilities, key(len(steps) - 1, Purpose.CANDIDATE))[:, None]

    model._prepare_denoiser_inputs, model.forward = begin_block, recorded
    with (
        mock.patch.object(generation.EntropyBoundSampler, "initialize_canvas", noise),
        mock.patch.object(torch, "multinomial", multinomial),
    ):
        output = model.generate(
            torch.tensor([prompt]),
            max_new_tokens=new_tokens,
            sampler_config=generation.EntropyBoundSamplerConfig(entropy_bound),
            eos_token_id=VOCAB,  # there is no such token
            **options,
        )
    return output.sequences[0, len(prompt) :].tolist(), steps
