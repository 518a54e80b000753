"""Which running request makes way for more urgent ones. With one priority, none ever does.

A request is preempted only for a slot or pages that the urgent lack, and only if that can help. A
less urgent prefill keeps what it has, and merely waits while the urgent take the step's tokens.
"""

from collections import Counter
from collections.abc import Sequence

from jaxmm.scheduler.cache.manager import CacheManager
from jaxmm.scheduler.limits import SchedulerLimits
from jaxmm.scheduler.request import Request
from jaxmm.scheduler.waiting import WaitingQueue


def in_the_way(
    waiting: WaitingQueue, running: Sequence[Request], cache: CacheManager, limits: SchedulerLimits
) -> Request | None:
    """The next to preempt. In `running`, the least urgent and then the newest is last."""
    if not running:
        return None
    last = running[-1]
    if running[0].priority == last.priority and not waiting.outranks(last):
        return None

    may_start = waiting.outranks(last) and not waiting.peek().tokens_in_flight
    # Others may pass one that lacks an adapter's slot, so it does not wait for their prefills.
    lacks_slot = may_start and cache.adapters.has_no_slot_for(waiting.peek())
    if lacks_slot and (user := _of_the_least_used_adapter(running, waiting.peek().priority)):
        return user

    prefill = next((request for request in running if not request.decoding), None)
    if prefill and not waiting.outranks(prefill):  # nobody is admitted until it ends
        is_starved = cache.lacks_pages(prefill, prefill.computed + limits.step_tokens)
        return last if is_starved and prefill.priority < last.priority else None

    return last if may_start and _preempting_admits_more(waiting, running, cache, limits) else None


def _preempting_admits_more(
    waiting: WaitingQueue, running: Sequence[Request], cache: CacheManager, limits: SchedulerLimits
) -> bool:
    """Of as many as one step could start."""
    slots = limits.requests - len(running)
    pages = cache.pool.available
    tokens = limits.step_tokens
    prompt = None
    for request in waiting.most_urgent():
        if tokens <= 0 or cache.adapters.has_no_slot_for(request):
            break
        slots -= 1
        is_another_choice = limits.prefix_caching and request.prompt is prompt
        pages -= limits.paging.pages_for(1) if is_another_choice else cache.pages_to_admit(request)
        prompt = request.prompt
        tokens -= request.known
        if slots < 0 or pages < 0:
            lesser = [other for other in running if other.priority > request.priority]
            return pages + sum(limits.paging.pages_for(other.known) for other in lesser) >= 0
    return False


def _of_the_least_used_adapter(running: Sequence[Request], priority: int) -> Request | None:
    """Only an adapter whose requests are all less urgent can be made to give up its slot."""
    kept = {request.adapter for request in running if request.priority <= priority}
    others = [request for request in running if request.adapter and request.adapter not in kept]
    users = Counter(request.adapter for request in others)
    return min(reversed(others), key=lambda request: users[request.adapter], default=None)
