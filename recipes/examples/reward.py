def compute_score(solution_str, ground_truth, extra_info):
    found = ground_truth.lower() in solution_str.lower()
    right = found and not extra_info["truncated"]
    return {
        "score": 1 - 0.02 * extra_info["response_tokens"] if right else 0.0,
        "accuracy": right,
        "mask_sample": not found and not solution_str.isascii(),
    }
