"""SGLang: launching and supervising its servers, the client, and the CPU platform."""
