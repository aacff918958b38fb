import json

import pytest

_BERT = {
    "model_type": "bert", "vocab_size": 1000, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
    "num_attention_heads": 2, "max_position_embeddings": 512,
}  # fmt: skip
_LLAMA = _BERT | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "max_position_embeddings": 2048}
CONFIGS = {
    "llama": _LLAMA | {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 3},
    "bert": _BERT | {"architectures": ["BertForMaskedLM"]},
    "encoder": _BERT | {"architectures": ["BertModel"]},
    "roberta": _BERT | {"model_type": "roberta", "max_position_embeddings": 514},
    "t5": {
        "model_type": "t5", "is_encoder_decoder": True, "vocab_size": 1000, "d_model": 64, "d_kv": 32, "d_ff": 128,
        "num_layers": 1, "num_heads": 2, "n_positions": 512, "relative_attention_num_buckets": 32,
        "decoder_start_token_id": 0,
    },
    "bart": {
        "model_type": "bart", "architectures": ["BartForSequenceClassification"], "is_encoder_decoder": True,
        "vocab_size": 1000, "d_model": 64, "encoder_layers": 1, "decoder_layers": 1,
    },
    "vit": {
        "model_type": "vit", "architectures": ["ViTForImageClassification"], "image_size": 64, "hidden_size": 64,
        "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 128, "num_channels": 3,
    },
    "whisper": {
        "model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"], "is_encoder_decoder": True,
        "num_mel_bins": 80, "max_target_positions": 448, "encoder_layers": 1, "decoder_layers": 1,
    },
    "llava": {
        "model_type": "llava", "architectures": ["LlavaForConditionalGeneration"], "text_config": _LLAMA,
        "vision_config": {"model_type": "clip_vision_model", "num_hidden_layers": 2},
    },
    "jamba": _LLAMA | {
        "model_type": "jamba", "architectures": ["JambaForCausalLM"], "num_hidden_layers": 2, "num_key_value_heads": 2,
        "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False,
    },
    "timm": {"architecture": "resnet10t", "num_classes": 10, "pretrained_cfg": {"input_size": [3, 176, 176]}},
}  # fmt: skip


@pytest.fixture
def config(tmp_path):
    """Writes a small model's config, with changes, and returns its path."""

    def write(name, **changes):
        path = tmp_path / f"{name}.json"
        path.write_text(json.dumps(CONFIGS[name] | changes))
        return path

    return write
