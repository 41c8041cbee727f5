"""Top-k distillation of one output head into another, without the logits of either."""

import torch

import logitless

TOKENS, HIDDEN, VOCABULARY, K = 512, 64, 4096, 32


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    hidden = torch.randn(TOKENS, HIDDEN, device=device)
    labels = torch.zeros(TOKENS, dtype=torch.long, device=device)  # this loss reads no label
    teacher_weight = torch.randn(VOCABULARY, HIDDEN, device=device) * 0.6
    student_weight = torch.zeros(VOCABULARY, HIDDEN, device=device, requires_grad=True)
    optimizer = torch.optim.Adam([student_weight], lr=0.03)

    teacher = logitless.linear_logprobs(hidden, teacher_weight, labels, top_k=K, entropy=False)
    target = teacher.top_log_probs.log_softmax(-1)  # [tokens, K]

    def divergence(student: logitless.LogProbs, target: torch.Tensor) -> torch.Tensor:
        return (target.exp() * (target - student.scores)).sum(-1)

    for step in range(21):
        loss, _ = logitless.linear_token_loss(
            hidden, student_weight, labels, divergence, target, score_ids=teacher.top_ids, entropy=False
        )
        optimizer.zero_grad()
        (loss / TOKENS).backward()
        optimizer.step()
        if step % 5 == 0:
            print(f"step {step:2}  KL {loss.item() / TOKENS:.3f}")


if __name__ == "__main__":
    main()
