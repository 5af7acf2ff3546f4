"""PPO (Schulman et al., 2017) learns to balance Gymnasium's CartPole, in a loop of its own.

`mg.jit` compiles the choice of an action and the update, and `mg.scan` sums the advantages back in time.
"""

import argparse

import multigrad as mg
import gymnasium
import keras
import numpy as np
from keras import layers, ops
from matplotlib.figure import Figure

CARTS, STEPS = 32, 128  # One round plays so many steps on so many carts.
EPOCHS, BATCHES = 8, 8  # It then goes through them so often, in so many parts.
DISCOUNT, SMOOTHING, CLIP = 0.99, 0.95, 0.2
GOAL, WINDOW = 475, 100  # The task is solved at that mean return over so many episodes.


class Agent:
    def __init__(self, seed):
        self.seeds = keras.random.SeedGenerator(seed)
        self.actor, self.critic = self.network(), self.network()
        self.optimizer = keras.optimizers.Adam(1e-3, epsilon=1e-5, clipnorm=0.5)

    def network(self):
        start = mg.random.Initializer(seed=self.seeds)
        hidden = [layers.Dense(64, "tanh", kernel_initializer=start) for _ in range(2)]
        last = layers.Dense(1, kernel_initializer="zeros")
        return keras.Sequential([keras.Input((4,)), *hidden, last])

    def log_chance(self, observations, actions):
        """The actor gives the logit of a push to the right."""
        logits = self.actor(observations)[:, 0]
        return ops.log_sigmoid(ops.where(actions, logits, -logits))

    def value(self, observations):
        return 100 * self.critic(observations)[:, 0]  # No discounted return is larger.

    @mg.jit
    def act(self, observations):
        chance = ops.sigmoid(self.actor(observations)[:, 0])
        return mg.random.uniform((CARTS,), seed=self.seeds) < chance

    @mg.jit
    def assess(self, observations, actions, rewards, has_fallen, has_ended):
        """Turns a round into rows to learn from. `observations` has one more step than the rest."""
        values = ops.reshape(self.value(ops.reshape(observations, (-1, 4))), (-1, CARTS))
        errors = rewards + DISCOUNT * ops.where(has_fallen, 0.0, values[1:]) - values[:-1]

        def back_in_time(later, step):
            error, has_ended = step
            advantage = error + DISCOUNT * SMOOTHING * ops.where(has_ended, 0.0, later)
            return advantage, advantage

        steps = ops.flip(errors, 0), ops.flip(has_ended, 0)
        advantages = ops.flip(mg.scan(back_in_time, ops.zeros(CARTS), steps)[1], 0)
        seen, taken = ops.reshape(observations[:-1], (-1, 4)), ops.ravel(actions)
        return {
            "observations": seen,
            "actions": taken,
            "old_log_chance": self.log_chance(seen, taken),
            "advantages": ops.ravel((advantages - ops.mean(advantages)) / ops.std(advantages)),
            "returns": ops.ravel(advantages + values[:-1]),
            "counts": ops.ravel(rewards),  # A step that only resets its cart has no reward.
        }

    def loss(self, observations, actions, old_log_chance, advantages, returns, counts):
        ratio = ops.exp(self.log_chance(observations, actions) - old_log_chance)
        is_clipped = ops.where(advantages > 0, ratio > 1 + CLIP, ratio < 1 - CLIP)
        gain = ops.where(is_clipped, ops.stop_gradient(ratio), ratio) * advantages
        return ops.mean(counts * (ops.square((self.value(observations) - returns) / 100) - gain))

    @mg.jit
    def update(self, rows, chosen):
        batch = {name: ops.take(column, chosen, axis=0) for name, column in rows.items()}
        weights = self.actor.trainable_weights + self.critic.trainable_weights
        self.optimizer.apply(mg.grad(self.loss, wrt=weights)(**batch), weights)


def play(agent, carts, observation):
    """Returns the arguments of `assess`."""
    observations, steps = [observation], []
    for _ in range(STEPS):
        action = ops.convert_to_numpy(agent.act(observation))
        observation, reward, has_fallen, is_over, _ = carts.step(action.astype(int))
        observations.append(observation)
        steps.append((action, reward.astype("float32"), has_fallen, has_fallen | is_over))
    return np.stack(observations), *map(np.stack, zip(*steps, strict=True))


def save_curve(means, path):
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(CARTS * STEPS * np.arange(1, len(means) + 1), means)
    axes.axhline(GOAL, color="gray", linestyle="--")
    axes.set(xlabel="Steps played", ylabel=f"Mean return of the last {WINDOW} episodes")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=100, help="the most that it may take")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="cartpole.png")
    args = parser.parse_args()

    carts = gymnasium.make_vec("CartPole-v1", CARTS)
    carts = gymnasium.wrappers.vector.RecordEpisodeStatistics(carts, WINDOW)
    agent, random = Agent(args.seed), np.random.default_rng(args.seed)
    observation, means = carts.reset(seed=args.seed)[0], []
    bar = keras.utils.Progbar(args.rounds, unit_name="round", stateful_metrics=["return"])
    while len(means) < args.rounds and max(means, default=0) < GOAL:
        played = play(agent, carts, observation)
        observation, rows = played[0][-1], agent.assess(*played)
        if not means:
            mg.testing.record("first advantages", rows["advantages"])  # For `multigrad compare`.
        for _ in range(EPOCHS):
            for chosen in random.permutation(CARTS * STEPS).astype("int32").reshape(BATCHES, -1):
                agent.update(rows, chosen)
        means.append(np.mean(carts.return_queue))
        bar.update(len(means), [("return", means[-1])], finalize=means[-1] >= GOAL or None)

    print(f"Mean return of the last {WINDOW} episodes: {means[-1]:.1f}")
    save_curve(means, args.plot)
    print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
