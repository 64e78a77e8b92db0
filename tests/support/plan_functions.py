"""A plan function and a cost function that tests name as `support.plan_functions:NAME`."""


def get_final_state(episode):
    return episode["observation.state"][-1]


def compute_negative_x(plan):
    return -plan["x"]
