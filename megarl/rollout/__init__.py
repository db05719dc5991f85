"""SGLang engines, and the workers that turn prompts into graded samples through them."""
