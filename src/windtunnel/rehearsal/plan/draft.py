"""The script of a plan."""

import json
from dataclasses import dataclass
from functools import cache

import jinja2
from msgspec.structs import asdict

from windtunnel.core.results.run import Plan, Task
from windtunnel.rehearsal.plan.choices import Choices, settle
from windtunnel.rehearsal.plan.lookup import find_model, require
from windtunnel.rehearsal.plan.model import Model
from windtunnel.runtime import Interpreter

_CLASSES: dict[Task, str] = {
    "causal-lm": "AutoModelForCausalLM",
    "masked-lm": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "vision-language": "AutoModelForImageTextToText",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "image-classification": "AutoModelForImageClassification",
    "speech-seq2seq": "AutoModelForSpeechSeq2Seq",
}
_PEFT_TASKS: dict[Task, str] = {
    "causal-lm": "CAUSAL_LM",
    "seq2seq": "SEQ_2_SEQ_LM",
    "text-classification": "SEQ_CLS",
    "token-classification": "TOKEN_CLS",
    "question-answering": "QUESTION_ANS",
}


@dataclass(frozen=True)
class Draft:
    plan: Plan
    model: Model
    script: str
    installed: set[str]

    def check_libraries(self, interpreter: Interpreter) -> None:
        """Only a rehearsal needs them here. The script may be meant for another machine."""
        plan = self.plan
        is_quantised = plan.adapter == "qlora" or plan.optimizer == "adamw-8bit"
        needed = [
            name
            for name, is_used in {plan.library: True, "peft": plan.adapter, "bitsandbytes": is_quantised}.items()
            if is_used
        ]
        require(needed, self.installed, interpreter)


def draft_plan(name: str, choices: Choices, interpreter: Interpreter, gpu_count: int = 1) -> Draft:
    model, installed = find_model(name, interpreter)
    plan = settle(choices, model, gpu_count)
    return Draft(plan, model, write_script(plan, model, trust_remote_code=choices.trust_remote_code), installed)


def write_script(plan: Plan, model: Model, *, trust_remote_code: bool = False) -> str:
    """Text from outside enters the script only through `literal`, so it stays text."""
    half, _, kind = plan.precision.partition("-")
    is_sharded = plan.sharding not in (None, "ddp")
    autocasts = kind == "mixed" or (kind == "true" and plan.adapter is not None)
    return (
        _templates()
        .get_template("script.py.jinja")
        .render(
            asdict(plan),
            source=model.source,
            has_weights=model.has_weights,
            embedded_config=json.dumps(model.config) if model.is_config_embedded else None,
            ends_with_eos=plan.task == "text-classification" and model.config.get("is_encoder_decoder"),
            timm_arguments=model.timm_arguments,
            trust_remote_code=trust_remote_code,
            model_class=_CLASSES[plan.task],
            peft_task=_PEFT_TASKS.get(plan.task),
            half=half if kind else None,
            weights_dtype="HALF" if kind == "true" else "torch.float32",
            is_sharded=is_sharded,
            autocasts=autocasts and not is_sharded,
            scales=autocasts and half != "bf16" and not plan.inference,
        )
    )


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("windtunnel.rehearsal.plan"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["literal"] = _literal
    return templates


def _literal(value: object) -> str:
    """As `repr`, in the double quotes that formatters prefer."""
    text = ascii(value)
    return text if '"' in text or "\\" in text else text.replace("'", '"')
