def reward(solution_str):
    return len(solution_str) % 3
