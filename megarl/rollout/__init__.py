"""From a prompt to graded samples: chat templates, transcripts and turns."""
