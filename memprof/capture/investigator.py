class Investigator:
    is_tracing = False

    def __init__(self, *a):
        pass

    def eval_batch_begins(self, *a):
        pass

    evaluation_ended = step_ended = eval_batch_begins
