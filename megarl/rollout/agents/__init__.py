"""Runs episodes in which the user's agent asks for the model's turns, through OpenAI's or Anthropic's API.

`runner` starts the agent in a sandbox process (`agent_host`), with an API key that is valid for one episode
(`client_settings`). Each of the agent's requests then passes through:

1. `endpoint`: the HTTP server, which finds the episode by its key.
2. `protocols`: read and check the request, which becomes a `ChatRequest`.
3. `session`: tells a retry from a new request, so that no turn is sampled or trained twice, and keeps apart
   the turns that are only served (`model_names`).
4. `turn_input`: finds the earlier turn that the request continues (`turn_matching`), and encodes the rest,
   with any `prefill`.
5. `conversation`: samples the next turn within the episode's budget, and appends it to a row.
6. `protocols` again: write the `ChatReply`. `keep_alive` holds the connection open until then.
"""
