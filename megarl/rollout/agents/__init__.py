"""Runs episodes in which the user's agent asks for the model's turns, through an OpenAI-compatible endpoint.

`runner` starts the agent in a sandbox process (`agent_host`), with an API key that is valid for one episode.
Each of the agent's requests then passes through:

1. `endpoint`: the HTTP server, which finds the episode by its key.
2. `session`: tells a retry from a new request, so that no turn is sampled or trained twice.
3. `chat_request`: reads and checks the request.
4. `conversation`: finds the earlier turn that the request continues (`turn_matching`), samples the next one
   within the episode's budget, and appends it to a row.
5. `chat_response`: puts the turn into OpenAI's format. `keep_alive` holds the connection open until then.
"""
