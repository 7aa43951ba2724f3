"""What callers can take under default settings."""

from concurrent.futures import ThreadPoolExecutor


def test_jobs_that_are_sent_together_do_not_all_pass_for_the_last_of_a_quota(stack):
    caller = stack.new_caller("--quota", "0.0001", "--rate", "100")
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda _: caller.post(params={"seconds": 0.5}), range(4)))
    assert sorted(each.status_code for each in replies) == [200, 429, 429, 429]
    stack.call("PATCH", f"/v1/keys/{caller.name}", json={"quota_s": 30})
    assert all(caller.post().ok for _ in range(2))  # nothing stays reserved


def test_metrics_are_not_served_through_a_proxy(stack):
    assert stack.fetch("/metrics").ok
    assert stack.fetch("/metrics", {"X-Forwarded-For": "203.0.113.7"}).status_code == 403
