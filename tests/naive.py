"""The bilevel paper's algorithms, transcribed sample by sample in float64, with one hidden tanh layer."""

import numpy as np


def unpack(vector, n_inputs, n_hidden):
    w1, b1, rest = np.split(vector, [n_hidden * n_inputs, n_hidden * (n_inputs + 1)])
    n_outputs = len(rest) // (n_hidden + 1)
    return w1.reshape(n_hidden, n_inputs), b1, rest[:-n_outputs].reshape(n_outputs, n_hidden), rest[-n_outputs:]


def network(vector, x, n_hidden=8):
    """The outputs, and the gradient of each with respect to ``vector``."""
    w1, b1, w2, b2 = unpack(vector, len(x), n_hidden)
    hidden, rows = np.tanh(w1 @ x + b1), []
    for unit in np.eye(len(b2)):
        inner = (unit @ w2) * (1 - hidden**2)
        rows.append(np.concatenate([np.outer(inner, x).ravel(), inner, np.outer(unit, hidden).ravel(), unit]))
    return w2 @ hidden + b2, np.array(rows)


def project(vector, radius):
    return vector * min(1, radius / np.linalg.norm(vector))


def q_learning(theta, omega, batch, alpha, beta, gamma, radius):
    """Algorithm 1; with one output, Algorithm 2."""
    steps = []
    for s, a, next_s, done, r in zip(*batch, strict=True):
        q, gradients = network(theta, s)
        delta = q[a] - r - gamma * (1 - done) * network(omega, next_s)[0].max()
        steps.append(delta * gradients[a])
    return theta - beta * np.mean(steps, axis=0), project((1 - alpha) * omega + alpha * theta, radius)


def actor_critic(theta, omega, transition, alpha, beta, gamma, radius):
    """Algorithm 3, with a softmax policy."""
    s, a, next_s, done, r = transition
    (value,), (value_gradient,) = network(theta, s)
    delta = r + gamma * (1 - done) * network(theta, next_s)[0][0] - value
    logits, gradients = network(omega, s)
    score = gradients[a] - np.exp(logits) / np.exp(logits).sum() @ gradients
    return theta + beta * delta * value_gradient, project(omega + alpha * delta * score, radius)
