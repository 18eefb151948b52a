CREATE TABLE plants (
    name TEXT,
    color TEXT,
    height INTEGER,
    price INTEGER,
    stock INTEGER
);

INSERT INTO plants VALUES
    ('rose', 'red', 70, 5, 35),
    ('lily', 'white', 75, 21, 28),
    ('tulip', 'yellow', 10, 10, 47),
    ('daisy', 'pink', 30, 19, 48),
    ('poppy', 'red', 50, 6, 21),
    ('orchid', 'purple', 45, 11, 43),
    ('lavender', 'purple', 40, 24, 38),
    ('lotus', 'pink', 85, 4, 36),
    ('mint', 'white', 65, 16, 41),
    ('sage', 'blue', 35, 15, 24),
    ('basil', 'white', 55, 12, 11),
    ('clover', 'pink', 15, 7, 55),
    ('lilac', 'blue', 60, 9, 8),
    ('peony', 'red', 90, 22, 13),
    ('crocus', 'yellow', 25, 3, 33),
    ('thistle', 'purple', 80, 13, 57);
