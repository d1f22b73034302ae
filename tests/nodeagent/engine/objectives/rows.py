from tests.nodeagent.engine.jobs import chat


def pair(prompt, better, worse):
    return chat(prompt, better) | {"rejected": {"role": "assistant", "content": worse}}


# Two share a prompt, and their answers lie between each other's when sorted.
PAIRS = [pair(f"{n // 2 * 'say '}it", f"{n} please", f"{7 - n} now" + "!" * n) for n in range(8)]
RATED = [
    chat(f"tell {n}" + "?" * n, f"{n} please" if n % 3 else f"no{'!' * n}") | {"good": bool(n % 3)}
    for n in range(8)
]
