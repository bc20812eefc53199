"""Each router in NumPy, one token at a time.

A reference takes one group's real tokens, and returns a list of (expert, gate) for each.
"""

import math
from collections import Counter

import numpy as np

from mtf_lib.moe.routers.expert_choice import ExpertChoice
from mtf_lib.moe.routers.noisy_top_k import NoisyTopK
from mtf_lib.moe.routers.switch import NoTokenLeftBehind, Switch, SwitchByPriority
from mtf_lib.moe.routers.top_k import TopK
from mtf_lib.moe.routers.two_level import TwoLevel
from mtf_lib.moe.routers.vq import VQ
from tests.formulas import softmax, under


def ranked(scores):
    return sorted(range(len(scores)), key=lambda e: -scores[e])


def seat(requests, tokens, capacity, one_each=False):
    """Serves (token, expert, gate) requests in order, while there is room."""
    served, load = [[] for _ in range(tokens)], Counter()
    for token, expert, gate in requests:
        if load[expert] < capacity and not (one_each and served[token]):
            load[expert] += 1
            served[token].append((expert, gate))
    return served


def balance(p, choices):
    return p.shape[1] * np.bincount(choices, minlength=p.shape[1]) / len(p) @ p.mean(0)


def scores_of(router, logits):
    s = softmax(logits) if router.scores == "softmax" else 1 / (1 + np.exp(-logits))
    return s, s / s.sum(-1, keepdims=True)


def is_made(router, gate, draw):
    rules = {"all": True, "none": False, "threshold": gate > router.threshold}
    return rules[router.policy] if router.policy in rules else draw < gate / router.threshold


def top_k(router, x, w, draws, capacity):
    s, p = scores_of(router, x @ w["scores"])
    choices, requests = np.array([ranked(row)[: router.k] for row in s]), []
    for token, experts in enumerate(choices):
        gates = s[token, experts] / (s[token, experts].sum() + 1e-9 if router.k > 1 else 1)
        for rank, (expert, gate) in enumerate(zip(experts, gates, strict=True)):
            if rank == 0 or is_made(router, gate, draws[0][token, rank] if draws else None):
                requests.append((0 if router.in_token_order else rank, token, expert, gate))
    losses = {"balance_loss": 0.01 * balance(p, choices[:, 0])}
    if router.balance_second_choices:
        rest = p * (1 - np.eye(p.shape[1])[choices[:, 0]])
        losses["second_place_loss"] = 0.005 * balance(rest / rest.sum(1)[:, None], choices[:, 1])
    requests.sort(key=lambda request: request[0])
    return seat([request[1:] for request in requests], len(x), capacity), losses


def switch(router, x, w, draws, capacity):
    if router.noise == "jitter":
        x = x * (0.99 + 0.02 * draws[0])
    elif router.noise == "dropout":
        x = x * draws[0] / 0.9
    s, p = scores_of(router, x @ w["scores"])
    choices = [ranked(row) for row in (np.log(s) + draws[0] if router.noise == "sample" else s)]
    tries = router.tries if isinstance(router, NoTokenLeftBehind) else 1
    requests = [(t, c[r], s[t, c[r]]) for r in range(tries) for t, c in enumerate(choices)]
    if isinstance(router, SwitchByPriority):
        requests.sort(key=lambda request: -request[2])
    losses = {"balance_loss": 0.01 * balance(p, [c[0] for c in choices])}
    return seat(requests, len(x), capacity, one_each=True), losses


def expert_choice(router, x, w, draws, capacity):
    p = softmax((x @ w["scores"]).T)
    taken = [ranked(row)[:capacity] for row in p]
    takers = [[e for e, tokens in enumerate(taken) if t in tokens] for t in range(len(x))]
    served = [[(e, p[e, t] / len(experts)) for e in experts] for t, experts in enumerate(takers)]
    return served, {"balance_loss": 0.01 * len(x) * (p.mean(0) ** 2).sum()}


def noisy_top_k(router, x, w, draws, capacity):
    clean, spread = x @ w["scores"], np.logaddexp(0, x @ w["noise"]) + 0.01
    noisy = clean + spread * draws[0]
    importance, load, requests = np.zeros(clean.shape[1]), np.zeros(clean.shape[1]), []
    for token, row in enumerate(noisy):
        best = ranked(row)[: router.k]
        importance[best] += (gates := softmax(row[best]))
        requests += [(rank, token, best[rank], gates[rank]) for rank in range(router.k)]
        for e in range(len(row)):
            bar = np.sort(np.delete(row, e))[-router.k]
            load[e] += math.erfc((bar - clean[token, e]) / spread[token, e] / math.sqrt(2)) / 2
    totals = {"importance_loss": importance, "load_loss": load}
    losses = {name: 0.01 * y.var() / (y.mean() ** 2 + 1e-10) for name, y in totals.items()}
    return seat([request[1:] for request in sorted(requests)], len(x), capacity), losses


def vq(router, x, w, draws, capacity):
    vectors = x[None] if router.k == 1 else np.einsum("td,dkc->ktc", x, w["projection"])
    centroids, scales = w["centroids"], softmax(w["scales"])
    requests, errors = [], []
    for part in vectors:
        for token, vector in enumerate(part):
            expert = (((vector - centroids) ** 2).sum(1) / scales).argmin()
            requests.append((token, expert, 1.0))
            errors.append(((vector - centroids[expert]) ** 2).mean())
    counts = np.bincount([request[1] for request in requests], minlength=len(scales))
    losses = {"commitment_loss": 0.25 * np.mean(errors), "scale_loss": (counts * scales).mean()}
    if not router.average_decay:
        losses["codebook_loss"] = np.mean(errors)
    return seat(requests, len(x), capacity), {name: 0.01 * y for name, y in losses.items()}


def two_level(router, x, w, draws, capacity):
    """Level by level: each cluster routes the buffer that the outer router has filled."""
    places, losses = top_k(router.outer, x, under(w, "outer/"), draws, capacity)
    _, clusters, members = w["inner"].shape
    served, inner_losses = [[] for _ in x], []
    for cluster in range(clusters):
        rank = [ranked(row).index(cluster) for row in x @ w["outer/scores"]]
        buffer = [(t, g) for t in range(len(x)) for c, g in places[t] if c == cluster]
        buffer.sort(key=lambda entry: rank[entry[0]])
        firsts, seconds, strong = [], [], []
        for token, outer_gate in buffer:
            p = softmax(x[token] @ w["inner"][:, cluster])
            a, b = ranked(p)[:2]
            if outer_gate > 0.5:
                strong.append(p)
                firsts.append((token, a, outer_gate * p[a] / (p[a] + p[b])))
                if is_made(router.outer, p[b] / (p[a] + p[b]), None):
                    seconds.append((token, b, outer_gate * p[b] / (p[a] + p[b])))
            else:
                seconds.append((token, a, outer_gate))
        room = max(capacity // members, 2) if capacity < math.inf else capacity
        queue = firsts + seconds
        if router.outer.in_token_order:
            queue.sort(key=lambda request: request[0])
        for token, found in enumerate(seat(queue, len(x), room)):
            served[token] += [(cluster * members + member, gate) for member, gate in found]
        if strong:
            inner_losses.append(balance(np.array(strong), np.argmax(strong, 1)))
    return served, losses | {"inner_balance_loss": 0.01 * np.mean(inner_losses)}


def route(router, *arguments):
    references = {TopK: top_k, Switch: switch, ExpertChoice: expert_choice, NoisyTopK: noisy_top_k}
    references |= {VQ: vq, TwoLevel: two_level}
    return next(f for kind, f in references.items() if isinstance(router, kind))(router, *arguments)


def expert_output(x, w, expert):
    inner, outer = (
        w[name].reshape(-1, *w[name].shape[-2:])[expert] for name in ("input", "output")
    )
    return np.maximum(x @ inner, 0) @ outer
