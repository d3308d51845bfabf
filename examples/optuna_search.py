"""Tune two settings on Pendulum with Optuna, which stops unpromising trials early.

It needs `pip install optuna`. Arguments are presets, such as `debug`. The study is kept in
search.db, so running it again, or in several terminals at once, adds trials to it.
"""

import sys

import keras
import optuna

import tfwm

PRESETS = sys.argv[1:]
TRIALS, STEPS = (2, 100) if "debug" in PRESETS else (20, 3000)


class Pruning(keras.callbacks.Callback):
    def __init__(self, trial: optuna.Trial) -> None:
        super().__init__()
        self.trial, self.pruned = trial, False

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        self.trial.report(logs["eval_return"], epoch)
        self.model.stop_training = self.pruned = self.trial.should_prune()


def objective(trial: optuna.Trial) -> float:
    agent = tfwm.Agent(
        "gym_Pendulum-v1",
        configs=PRESETS,
        seed=trial.number,  # With one seed for all, the search would tune to that seed's luck.
        eval_every=500,
        world_model={"lr": trial.suggest_float("world_model.lr", 1e-4, 1e-2, log=True)},
        actor_critic={"entropy": trial.suggest_float("actor_critic.entropy", 1e-4, 1e-1, log=True)},
    )
    pruning = Pruning(trial)
    history = agent.fit(
        steps=STEPS, callbacks=[pruning], verbose=0, logdir=f"search/{trial.number}"
    )
    if pruning.pruned:
        raise optuna.TrialPruned
    return history.history["eval_return"][-1]


if __name__ == "__main__":
    study = optuna.create_study(
        study_name="pendulum",
        storage="sqlite:///search.db",
        direction="maximize",
        pruner=optuna.pruners.MedianPruner(n_warmup_steps=3),
        load_if_exists=True,
    )
    study.optimize(objective, n_trials=TRIALS, catch=[tfwm.RunError])  # Such as diverged weights.
    print(study.best_params, study.best_value)
