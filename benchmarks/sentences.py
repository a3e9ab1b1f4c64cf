"""Real embeddings: all-MiniLM-L6-v2 over docstrings. Making them needs requirements/examples.txt."""

from pathlib import Path

import numpy as np

CACHE = Path(__file__).parent / ".sentences_cache"


def sentence_embeddings(count=20_000):
    """Unit float32 vectors (count, 384) of distinct sentences from the standard library, NumPy and SciPy."""
    path = CACHE / f"{count}.npy"
    if not path.exists():
        import scipy

        from examples.semantic_search import STANDARD_LIBRARY, docstring_sentences, embed

        files = [*STANDARD_LIBRARY.glob("*.py")]
        files += [file for package in (np, scipy) for file in Path(package.__file__).parent.rglob("*.py")]
        sentences = docstring_sentences(files)
        chosen = np.random.default_rng(0).choice(len(sentences), count, replace=False)
        vectors = embed([sentences[row] for row in chosen]).numpy()
        CACHE.mkdir(exist_ok=True)
        np.save(path, vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
    return np.load(path)
