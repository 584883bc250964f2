class Forecaster:
    def training_begins(self, *a):
        pass

    step_ended = batch_ended = evaluation_begins = training_begins
