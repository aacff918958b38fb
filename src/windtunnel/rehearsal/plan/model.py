"""What a model's config says of the job that trains it."""

from dataclasses import dataclass
from typing import Any, Literal

from windtunnel.core.errors import InputError
from windtunnel.core.results.run import Task

_TASKS_BY_HEAD: dict[str, Task] = {
    "ForCausalLM": "causal-lm",
    "LMHeadModel": "causal-lm",
    "ForMaskedLM": "masked-lm",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForImageClassification": "image-classification",
}
_SEQ2SEQ_HEADS = ("ForConditionalGeneration", "MTModel")
_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_target_positions", "max_seq_len", "seq_length")
# These number their positions from after the padding token, so their table is two rows longer than their longest input.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")
# Where the config's keys mislead. These rotate by a table of fixed length, and those have no table whatever they say.
_WITH_TABLE = ("gptj", "codegen", "roformer")
_WITHOUT_TABLE = (
    "llama", "mistral", "mixtral", "falcon", "bloom", "jamba", "nemotron_h", "deberta-v2", "xglm", "m2m_100",
)  # fmt: skip
# `create_model`'s own arguments, which timm does not take from a config either.
_NOT_OF_THE_MODEL = ("model_name", "pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path")


@dataclass(frozen=True)
class Model:
    name: str
    """As the user gave it."""
    source: str
    """As the library takes it."""
    config: dict[str, Any]
    has_weights: bool
    is_config_embedded: bool = False
    """Whether the script must carry the config, since the library could not read the file as it is saved."""

    @property
    def library(self) -> Literal["transformers", "timm"]:
        return "timm" if "architecture" in self.config and "model_type" not in self.config else "transformers"

    @property
    def longest_seq(self) -> int | None:
        text = self._text_config
        sizes = [text[key] for key in _POSITION_KEYS if type(text.get(key)) is int]
        is_t5 = "relative_attention_num_buckets" in text and "d_kv" in text
        if not sizes or sizes[0] <= 2 or is_t5:
            return None
        return int(sizes[0]) - 2 * (text.get("model_type") in _OFFSET_POSITIONS)

    @property
    def has_position_table(self) -> bool:
        """Whether a longer input fails, rather than only being unlike what the model learnt from."""
        text, kind = self._text_config, self._text_config.get("model_type")
        # A key such as `rotary_dim` may be there and switched off.
        names = [*(key for key, value in text.items() if value), str(text.get("position_embedding_type"))]
        is_relative = any({"rope", "rotary", "alibi"} & set(name.split("_")) for name in names)
        return kind in _WITH_TABLE or not (is_relative or kind in _WITHOUT_TABLE)

    @property
    def image_size(self) -> int | None:
        given = self._section("model_args").get("img_size") or self._section("pretrained_cfg").get("input_size")
        size = given or self.config.get("image_size")
        side = size[-1] if isinstance(size, list) and size else size
        return side if type(side) is int and side > 0 else None

    @property
    def timm_arguments(self) -> dict[str, Any]:
        """What a saved config changes in the stock architecture. From the Hub, timm reads that for itself."""
        size, classes = self._section("pretrained_cfg").get("input_size"), self.config.get("num_classes")
        arguments = {"num_classes": classes} if classes else {}
        if isinstance(size, list) and len(size) == 3 and size[0] != 3:
            arguments["in_chans"] = size[0]
        given = {key: value for key, value in self._section("model_args").items() if key not in _NOT_OF_THE_MODEL}
        return {} if self.has_weights else arguments | given

    def usual_task(self) -> Task:
        config, names = self.config, self.config.get("architectures")
        head = str(names[0]) if isinstance(names, list) and names else ""
        if self.library == "timm":
            return "image-classification"
        # Such as `T5WithLMHeadModel` and `BartModel`.
        is_whole = head.endswith("Model") and not head.endswith("EncoderModel") and "num_mel_bins" not in config
        if is_whole and config.get("is_encoder_decoder") and "vocab_size" in config:
            return "seq2seq"
        if task := next((task for suffix, task in _TASKS_BY_HEAD.items() if head.endswith(suffix)), None):
            return task
        if "vision_config" in config and head.endswith("ForConditionalGeneration"):
            return "vision-language"
        if "num_mel_bins" in config and config.get("is_encoder_decoder"):
            return "speech-seq2seq"
        if head.endswith(_SEQ2SEQ_HEADS) or (not head and config.get("is_encoder_decoder")):
            return "seq2seq"
        if not head and "vocab_size" in config:
            return "masked-lm" if "bert" in str(config["model_type"]) else "causal-lm"
        if head.endswith("Model") and ("vocab_size" in config) != ("num_channels" in config):  # A bare backbone.
            return "text-classification" if "vocab_size" in config else "image-classification"
        raise InputError(
            f"plan has no ordinary script for {head or config['model_type']}. "
            "Name a task with --task, or write a script and use `windtunnel run`."
        )

    @property
    def _text_config(self) -> dict[str, Any]:
        return self._section("text_config") or self.config

    def _section(self, key: str) -> dict[str, Any]:
        return section if isinstance(section := self.config.get(key), dict) else {}
