"""Routing from logits, or from x, in float32."""

import torch

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SCORES = {
    "none": lambda logits: logits,
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}


def best(values, count):
    """As topk, but ties go to the lower index."""
    return values.sort(dim=-1, descending=True, stable=True).indices[:, :count]


class Router:
    def __init__(self, tensors, rule):
        if rule["score_dtype"] != "f32":
            raise NotImplementedError("only float32 scores")
        self.tensors, self.rule = tensors, rule

    def logits(self):
        if "logits" in self.tensors:
            return self.tensors["logits"].float()
        logits = self.tensors["x"].float() @ self.tensors["router_weight"].float().T
        return (logits + self.tensors.get("router_bias", 0)).to(DTYPES[self.rule["logits_dtype"]]).float()

    def scores(self):
        scores = SCORES[self.rule["score"]](self.logits())
        return scores.nan_to_num(0, 0, 0) if self.rule["nan"] == "zero" else scores

    def keep_groups(self, choice):
        groups = choice.unflatten(1, (self.rule["n_group"], -1))
        leaders = min(2 if self.rule["group_score"] == "top2" else 1, groups.shape[2])
        merit = groups.topk(leaders).values.sum(-1)
        kept = torch.zeros_like(merit, dtype=torch.bool).scatter(
            1, best(merit, self.rule["topk_group"]), True
        )
        return groups.where(kept[..., None], 0.0 if self.rule["mask"] == "zero" else -torch.inf).flatten(1)

    def choose(self, scores):
        if "tid2eid" in self.tensors:
            return self.tensors["tid2eid"][self.tensors["input_ids"]].long()
        if "bias" in self.tensors:
            scores = scores + self.tensors["bias"].to(DTYPES[self.rule["bias_dtype"]])
        return best(self.keep_groups(scores) if self.rule["n_group"] > 1 else scores, self.rule["top_k"])

    def weigh(self, chosen):
        post = self.rule["post"]
        if post == "sum":
            chosen = chosen / (chosen.sum(-1, keepdim=True) + self.rule["eps"])
        else:
            chosen = SCORES[post](chosen)
        return (chosen * self.rule["scale"]).to(DTYPES[self.rule["weight_dtype"]]).float()

    def routes(self):
        scores = self.scores()
        ids = self.choose(scores)
        weights = self.weigh(scores.gather(1, ids))
        ids[self.rule.get("valid_tokens", len(ids)) :] = -1
        return ids, weights
