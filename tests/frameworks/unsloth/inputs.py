"""Small Unsloth scripts."""

from vrambench.frameworks.request import JobRequest, read_job

QWEN, LLAMA = "Qwen/Qwen2.5-3B-Instruct", "unsloth/Llama-3.2-3B-Instruct"
STANDBY = "os.environ.UNSLOTH_VLLM_STANDBY=1"
CAPS = "max_prompt_length=256, max_completion_length=768"


def script(
    load="fast_inference=True", peft="r=16", config=CAPS, model=QWEN, loader="FastLanguageModel", between=""
):
    adapted = "" if peft is None else f"model = {loader}.get_peft_model(model, {peft})\n"
    return (
        f"from unsloth import {loader}\nfrom trl import GRPOConfig, GRPOTrainer\n"
        f"model, tokenizer = {loader}.from_pretrained({model!r}, {load})\n{adapted}{between}\n"
        f"GRPOTrainer(model=model, reward_funcs=[len], args=GRPOConfig({config})).train()\n"
    )


def read(text=None, *overrides, **flags):
    flags = {"gpu": "T4", "framework_version": "2026.10.9", "vllm_version": "0.15.1"} | flags
    return read_job(JobRequest(text=text, overrides=overrides, **flags))


def job_of(text=None, *overrides, **flags):
    return read(text, *overrides, **flags).job
