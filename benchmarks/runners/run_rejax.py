"""Run a workload with Rejax. It compiles a whole run into one call, so startup ends with compilation."""

import time

import jax
from rejax import DQN, PPO, SAC

from workloads import parse_runner_arguments, report_measurement


def make_agent(workload):
    """Return Rejax's algorithm with the workload's env, sizes and hyperparameters."""
    common = {
        "env": workload.env.removeprefix("jax/").removeprefix("gymnax/"),
        "total_timesteps": workload.steps,
        "eval_freq": workload.steps,
        "skip_initial_evaluation": True,
        "num_envs": workload.num_envs,
        "learning_rate": workload.learning_rate,
        "gamma": workload.discount,
    }
    hidden = tuple(workload.hidden)
    if workload.algorithm == "ppo":
        return PPO.create(
            **common,
            num_steps=workload.rollout_steps,
            num_epochs=workload.epochs,
            num_minibatches=workload.minibatches,
            gae_lambda=workload.gae_lambda,
            ent_coef=workload.entropy_weight,
            max_grad_norm=0.5,
            agent_kwargs={"hidden_layer_sizes": hidden, "activation": workload.activation},
        )
    off_policy = common | {
        "num_epochs": round(workload.updates_per_step * workload.num_envs),  # updates for each vector step
        "batch_size": workload.batch_size,
        "buffer_size": workload.replay_capacity,
        "fill_buffer": workload.warm_up,
        "agent_kwargs": {"activation": workload.activation},
    }
    if workload.algorithm == "sac":
        return SAC.create(**off_policy, hidden_layer_sizes=hidden, polyak=0.995)
    if hidden != (64, 64):
        raise ValueError(f"hidden is {hidden}, but Rejax's DQN has the fixed hidden layer sizes (64, 64)")
    return DQN.create(
        **off_policy,
        ddqn=workload.double_q,
        target_update_freq=round(workload.target_period / workload.updates_per_step),  # in env steps
        eps_end=workload.epsilon,
        exploration_fraction=workload.exploration_fraction,
        max_grad_norm=10.0,
    )


def main():
    workload, _ = parse_runner_arguments()
    agent = make_agent(workload)
    key = jax.random.PRNGKey(0)
    train_agent = agent.replace(eval_callback=lambda *_: ()).train  # evaluation is not timed

    def evaluate_agent(state):
        return agent.eval_callback(agent, state, key)

    seed_count = 1
    training_keys = key
    if "seeds" in workload.settings:
        seed_count = len(workload.seeds)
        training_keys = jax.random.split(key, seed_count)
        train_agent = jax.vmap(train_agent)
        evaluate_agent = jax.vmap(evaluate_agent)

    compiled_run = jax.jit(train_agent).lower(training_keys).compile()
    start_time = time.time()
    state, _ = jax.block_until_ready(compiled_run(training_keys))
    seconds = time.time() - start_time
    _, returns = evaluate_agent(state)
    report_measurement(start_time, workload.steps * seed_count, seconds, float(returns.mean()))


if __name__ == "__main__":
    main()
