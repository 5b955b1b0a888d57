"""Reading of users' tables (participants, sessions, phenotypes and features), and their join by visit."""
