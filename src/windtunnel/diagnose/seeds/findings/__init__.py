"""What the user should know before trusting a study's figures."""

from windtunnel.core.results.common import Finding
from windtunnel.core.results.seeds import Comparison
from windtunnel.diagnose.seeds.findings import independence, values, variation
from windtunnel.diagnose.seeds.outcome import Outcome
from windtunnel.diagnose.seeds.request import Request


def find_all(request: Request, outcomes: list[Outcome], comparison: Comparison | None) -> list[Finding]:
    return [
        *values.missing_values(outcomes),
        *variation.seed_without_effect(request, outcomes),
        *variation.comparison_without_noise(comparison),
        *values.doubtful_values(outcomes),
        *values.other_metrics(request.metric, outcomes, is_printed=request.metric_file is None),
        *values.troubled_endings(outcomes),
        *values.repeated_attempts(outcomes),
        *independence.shared_files(request, outcomes),
        *independence.changed_inputs(outcomes),
    ]
