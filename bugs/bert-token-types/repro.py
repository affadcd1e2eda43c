"""A BERT reranker's scores under breakable CUDA graphs, beside those of eager execution.

python repro.py [MODEL]. It needs only vLLM, and exits with 0 once the scores agree.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

MODEL = sys.argv[1] if len(sys.argv) > 1 else "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "What is the capital of France?"
DOCUMENTS = ["Paris is the capital of France.", "The sea is cold in winter.", "France has cities."]
ALLOWED = 0.1


def scores(eager: bool) -> list[float]:
    os.environ.update(VLLM_USE_BREAKABLE_CUDAGRAPH="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM

    llm = LLM(MODEL, enforce_eager=eager, gpu_memory_utilization=0.02)
    return [llm.score(QUERY, each, use_tqdm=False)[0].outputs.score for each in DOCUMENTS]


if __name__ == "__main__":
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        graphs, eager = pool.map(scores, (False, True))
    for document, one, other in zip(DOCUMENTS, graphs, eager, strict=True):
        print(f"{one:8.3f} under graphs, {other:8.3f} eagerly: {document}")
    sys.exit(any(abs(one - other) > ALLOWED for one, other in zip(graphs, eager, strict=True)))
