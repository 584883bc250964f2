"""The runs behind `memprof demo`. memprof treats their lines as a user's."""
