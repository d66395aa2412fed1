"""SmolLM2-135M with its real weights, from the Hugging Face hub: a short answer. It needs transformers."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
PROMPT = AutoTokenizer.from_pretrained(NAME).apply_chat_template(
    QUESTION, add_generation_prompt=True, return_tensors="pt", return_dict=True
)


def get_model():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).to(DEVICE).eval()


def run(model):
    return model.generate(**PROMPT.to(DEVICE), do_sample=False, max_new_tokens=16)
