-- Works SQLite: joins, windows, triggers, text search, JSON, and statements that fail.
PRAGMA journal_mode = WAL;
CREATE TABLE item(id INTEGER PRIMARY KEY, name TEXT UNIQUE, price REAL CHECK (price >= 0), tags);
CREATE TABLE log(what);
CREATE TRIGGER costly AFTER UPDATE ON item BEGIN
  SELECT RAISE(ABORT, 'too costly') WHERE new.price > 1e6;
  INSERT INTO log VALUES (new.id);
END;
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 60000)
INSERT INTO item SELECT i, printf('item %x', i * 2654435761 % 1000000007), i % 977 / 7.0,
  json_object('a', i % 13, 'b', json_array(i % 5, hex(i))) FROM n;
CREATE INDEX by_price ON item(price, name);
INSERT INTO item VALUES (1, 'again', 1, NULL);
INSERT INTO item VALUES (NULL, 'negative', -1, NULL);
UPDATE item SET price = price * 1e4;
SELECT json('{"broken');
SELEKT 1;
BEGIN; UPDATE item SET price = price + 1 WHERE id % 3 = 0; SAVEPOINT s; DELETE FROM item; ROLLBACK TO s; COMMIT;
SELECT tags ->> 'a' AS a, count(*), round(avg(price), 6), max(name) FROM item GROUP BY a;
SELECT id, sum(price) OVER (ORDER BY id ROWS 9 PRECEDING), rank() OVER (ORDER BY price) FROM item ORDER BY 2, 1 LIMIT 40;
SELECT count(*) FROM item a JOIN item b ON a.price = b.price AND a.id < b.id WHERE a.name LIKE '%ab%';
CREATE VIRTUAL TABLE words USING fts5(name);
INSERT INTO words SELECT name FROM item;
SELECT count(*) FROM words WHERE words MATCH 'a1* OR 3f*';
CREATE VIRTUAL TABLE boxes USING rtree(id, low, high);
INSERT INTO boxes SELECT id, price, price + 3 FROM item WHERE id < 5000;
SELECT count(*), date('2020-02-29', '+1 year'), strftime('%j', 2459000.5) FROM boxes WHERE low < 50 AND high > 49;
ALTER TABLE log ADD COLUMN more DEFAULT 3;
VACUUM;
ANALYZE;
PRAGMA integrity_check;
.mode box
SELECT * FROM item WHERE name REGEXP 'a.b.c' LIMIT 9;
.sha3sum
