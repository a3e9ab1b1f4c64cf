"""Search the standard library's docstrings by meaning, and mine them for near-duplicates.

pip install -r requirements/examples.txt
python examples/semantic_search.py [picture.png]
"""

import ast
import re
import sys
import sysconfig
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

import nearfar as nf

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
QUESTIONS = [
    "How do I delete a folder and everything in it?",
    "Do two files hold the same?",
    "Is this year a leap year?",
]
NEAR_DUPLICATE = 0.95


def docstring_sentences(files):
    """Each distinct sentence once, in the order found."""
    sentences = {}
    for path in sorted(files):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)):
                for part in re.split(r"\n\n|(?<=\.)\s+(?=[A-Z])", ast.get_docstring(node) or ""):
                    if re.fullmatch(r"[A-Z][^>=]{25,160}\.", sentence := " ".join(part.split())):
                        sentences[sentence] = None
    return list(sentences)


@torch.no_grad()
def embed(sentences):
    """The mean of each sentence's token vectors. Batches of like length waste no time on padding."""
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    vectors = torch.empty(len(sentences), model.config.hidden_size)
    for batch in torch.tensor([len(one) for one in tokenizer(sentences).input_ids]).argsort().split(64):
        tokens = tokenizer([sentences[i] for i in batch], padding=True, return_tensors="pt")
        is_token = tokens.attention_mask[..., None]
        vectors[batch] = (model(**tokens).last_hidden_state * is_token).sum(1) / is_token.sum(1)
    return vectors


def draw(path, nearest):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6, 2.6), layout="constrained")
    bins = torch.linspace(0.2, 1.0, 81)
    axes.hist(nearest[nearest < NEAR_DUPLICATE], bins, color="#8aa4c8")
    axes.hist(nearest[nearest >= NEAR_DUPLICATE], bins, color="#d1495b", label="has a near-duplicate")
    axes.set(xlabel="cosine similarity to the nearest other sentence", ylabel="sentences")
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=100)


def main(picture="semantic_search.png"):
    sentences = docstring_sentences(STANDARD_LIBRARY.glob("*.py"))
    vectors, questions = embed(sentences + QUESTIONS).split([len(sentences), len(QUESTIONS)])

    index = nf.Index(vectors, "cosine_similarity")
    for question, similarities, rows in zip(QUESTIONS, *index.knn(questions, k=2), strict=True):
        print(f"\n{question}")
        for similarity, row in zip(similarities, rows, strict=True):
            print(f"  {similarity:.2f}  {sentences[row]}")

    # Without a corpus the rows are searched for each other, so every pair is found from both ends.
    similarities, others, offsets = nf.radius(vectors, metric="cosine_similarity", r=NEAR_DUPLICATE)
    rows = torch.repeat_interleave(offsets.diff())
    pairs = torch.nonzero(rows < others)[:, 0]
    print(f"\n{len(pairs)} near-duplicate pairs among {len(sentences)} sentences, such as")
    for pair in pairs[:: len(pairs) // 3 + 1]:
        print(f"  {similarities[pair]:.2f}  {sentences[rows[pair]]}\n        {sentences[others[pair]]}")

    draw(picture, nf.knn(vectors, metric="cosine_similarity", k=1).values[:, 0])


if __name__ == "__main__":
    main(*sys.argv[1:])
