"""Telling people of a night, by mail, chat or webhook, once."""
