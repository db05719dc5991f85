"""How a prompt becomes a graded group of samples.

A *sample*, or *episode*, is one attempt at a prompt: a single response, or several turns of the model with
observations between them. A *group* is all the samples of one prompt. A *row* is one token sequence of a
batch. An episode is one row, unless an agent rewrites its history, which starts another.

1. On the controller, `schedule/` decides which prompts are sampled when, and on which engine.
2. In that engine's rollout worker, `groups.GroupSampler.run_group` tokenises the prompt and runs its episodes
   concurrently. Start reading there.
3. An `episode.EpisodeRunner` runs each episode. There are three:
   - `turns.SingleTurnRunner` samples one response;
   - `turns.EnvironmentRunner` alternates between the model and the user's environment (`environments/`);
   - `agents.runner.AgentRunner` starts the user's agent, which asks for turns over HTTP (`agents/`).
   An `episode.EpisodeBudget` limits the turns and tokens, `parser.TurnParser` finds tool calls in a turn,
   and `transcript.Transcript` records each row's tokens, log-probs and response mask.
4. `grading.EpisodeGrader` calls the reward function, and `run_group` returns the group as a `Batch`.

Supervised fine-tuning samples nothing: `sft_rows` turns written conversations into rows. `template_checks`
and `plugin_checks` find mistakes in a run's settings before any worker starts.
"""
