import sys
from pathlib import Path

from windtunnel.analysis.memory import assess_memory
from windtunnel.core.hardware import find_gpu
from windtunnel.core.trace.entries import Alloc, EmptyCache, RecordStream
from windtunnel.rehearsal import OLDEST_TORCH, Setup
from windtunnel.rehearsal.attempt import attempt
from windtunnel.runtime import find_interpreter, make_job


def test_the_replayed_allocator_equals_the_live_one(script):
    job = script("""
        import os, random, torch
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "max_split_size_mb:512"
        random.seed(0)
        streams, kept = [torch.cuda.default_stream(), torch.cuda.Stream()], {}
        for turn in range(600):
            with torch.cuda.stream(random.choice(streams)):
                try:
                    kept[random.randrange(24)] = x = torch.empty(int(2 ** random.uniform(4, 30)), device="cuda")
                    x.record_stream(random.choice(streams))
                except torch.OutOfMemoryError:
                    kept.clear()
            if turn % 97 == 0:
                random.choice([torch.cuda.empty_cache, torch.cuda.synchronize, torch.cuda.reset_peak_memory_stats])()
        torch.cuda.empty_cache()
    """)
    gpu = find_gpu("gtx-1080-ti")
    interpreter = find_interpreter(Path(sys.executable), oldest_torch=OLDEST_TORCH)
    seen = attempt(Setup(make_job([str(job)], None), gpu, interpreter), "none")
    assert seen.all(EmptyCache) and seen.all(RecordStream) and "refused" in {each.outcome for each in seen.all(Alloc)}
    memory = assess_memory(seen.trace, gpu)
    assert memory.peak_allocated_bytes == seen.end.peak_allocated_bytes
    assert memory.peak_reserved_bytes == seen.end.peak_reserved_bytes
