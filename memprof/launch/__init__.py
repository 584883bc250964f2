"""Profiles an unchanged program."""
