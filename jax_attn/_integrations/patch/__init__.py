"""Sends other libraries' attention here."""
